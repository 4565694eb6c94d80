"""Trainable tables in host memory, with their hot rows on the device."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor

from opdeck.accelerator import get_accelerator
from opdeck.embeddings.training.backward_pass import is_in_backward
from opdeck.embeddings.training.base import outside_graphs, refuse_replicas
from opdeck.embeddings.training.lookup import FusedStep, look_up
from opdeck.embeddings.training.requests import check_request
from opdeck.embeddings.training.trainable import TrainableEmbeddingBags
from opdeck.embeddings.training.wrapper import TableWrapper, fill_all
from opdeck.ops.embedding.operators import batch_size

from .row_cache import Prefetched, RowCache


class CachedEmbeddingBags(TableWrapper):
    """Trains tables that stay in host memory, through an LRU cache of rows on the accelerator.

    It shares `optimizer` with `host`, so a scheduler keeps working, and frozen tables stay frozen.
    Its only parameter is the empty `updates`, which represents all tables in `requires_grad_` and
    `backward(inputs=...)`. It cannot be moved or cast. Its state dict is that of `host`, after a
    `flush()`. A copy or a pickle starts with an empty cache.

    The host keeps four more bytes for each row, and choosing what to evict scans the whole cache.
    The attributes `hits` and `misses` count the distinct rows of each request.

    To train tables in a file, build `host` with `device="meta"` and call
    `host.load_state_dict(torch.load(path, mmap=True), assign=True)`. Under
    `torch.serialization.set_default_mmap_options(mmap.MAP_SHARED)`, which Windows lacks, updates
    are written to the file.

    Args:
        host: Tables on the CPU that have a fused optimizer.
        cache_rows: How many rows of each table the device holds, with their optimizer state. It
            must cover all requests whose rows have yet to be updated.
    """

    _DERIVED = ("_local", "_cache")

    def __init__(self, host: TrainableEmbeddingBags, cache_rows: int) -> None:
        if not host.steps.is_cpu or cache_rows < 1:
            raise ValueError("the tables must be on the CPU, and cache_rows at least 1")
        super().__init__(host, _empty_cache(host, cache_rows))
        self.hits = self.misses = 0
        self._cache_rows, self._cache = cache_rows, RowCache(host, self._local)

    def __getstate__(self) -> dict[str, object]:
        """A copy starts with an empty cache, and requests in flight stay with this module."""
        self.flush()
        return super().__getstate__()

    def _derive(self) -> None:
        local = _empty_cache(self._whole, self._cache_rows)
        local.updates = self.updates
        object.__setattr__(self, "_local", local)
        self._cache = RowCache(self._whole, local)

    def prefetch(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Prefetched:
        """Start to copy a request's missing rows to the device, on a second stream.

        `indices` and `offsets` must be on the CPU. The rows stay in the cache until the backward
        pass has updated them, or until the result is dropped.

        Returns:
            A handle to pass to the module, once, in place of the request. Under reentrant
            checkpointing, pass the request itself instead.

        Raises:
            RuntimeError: `cache_rows` cannot hold the rows of all requests in flight.
        """
        host = self._whole
        if not (indices.is_cpu and offsets.is_cpu):
            raise ValueError("indices and offsets must be on the CPU, where the cache is managed")
        is_pooled = host.pooling != "none"
        batch_size(len(host.feature_table_map), indices, offsets, per_sample_weights, is_pooled)
        check_request(host._tables(), host.feature_table_map, indices, offsets)
        request = self._cache.admit(indices, offsets, per_sample_weights)
        self.hits += sum(map(len, request.slots.values())) - request.misses
        self.misses += request.misses
        return request

    def forward(
        self,
        indices: Tensor | Prefetched,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        """Look up a request with CPU indices and offsets, or a handle that `prefetch` returned."""
        return outside_graphs(self._look_up)(indices, offsets, per_sample_weights)

    def flush(self) -> TrainableEmbeddingBags:
        """Write every cached row back to the host's module, and return that."""
        self._cache.flush()
        return self._whole

    def _look_up(
        self, request: Tensor | Prefetched, offsets: Tensor | None, scales: Tensor | None
    ) -> Tensor:
        if any(trains := self._trains()):
            refuse_replicas()
        if not isinstance(request, Prefetched):
            if offsets is None:
                raise TypeError("indices need their offsets")
            request = self.prefetch(request, offsets, scales)
        # A checkpoint repeats its call during the backward pass.
        if (request.is_used and not is_in_backward()) or request not in self._cache.open:
            raise RuntimeError(
                "a prefetched request can be used only once, by the module that made it"
            )
        self._cache.wait_for(request)
        request.is_used = True
        scales = None if request.scales is None else request.scales.to(request.indices.device)
        close = partial(self._cache.open.discard, request)
        fused_step = FusedStep(trains, is_wrapped=True, after_step=close)
        result = look_up(
            self._local, fused_step, request.indices, request.offsets, scales, self.updates
        )
        if result.grad_fn is None or not any(trains):
            close()
        else:
            result.grad_fn.register_prehook(lambda grads: self._require_open(request))
        return result

    def _require_open(self, request: Prefetched) -> None:
        if request not in self._cache.open:
            raise RuntimeError("this request's rows may have left the cache: look them up again")

    def _entries_to_save(self) -> dict[str, Tensor]:
        return self.flush().state_dict()

    def _entries_to_load(self) -> dict[str, Tensor]:
        """Not flushed: a checkpoint may have been read straight into the host's tensors."""
        self._cache.finish_copies()
        return self._whole.state_dict()

    def _load_entries(
        self, entries: Mapping[str, Tensor], stored: Mapping[str, Tensor], prefix: str
    ) -> None:
        fill_all(entries, stored, prefix)
        self._cache.reload()


def _empty_cache(host: TrainableEmbeddingBags, cache_rows: int) -> TrainableEmbeddingBags:
    shapes = [(min(len(table), cache_rows), table.shape[1]) for table in host.weights]
    return host._zeros_like(shapes, device=get_accelerator().current_device_name())
