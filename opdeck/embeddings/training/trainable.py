"""TrainableEmbeddingBags: float tables that their own backward pass updates."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import FLOAT_TYPES, on_huge_pages
from opdeck._utils.torch_internals import active_ddp_module, gradient_hooks
from opdeck.embeddings.files import fbgemm
from opdeck.embeddings.plan import make_plan, naming_table
from opdeck.embeddings.serving import sources
from opdeck.embeddings.serving.table_batched import TableBatchedEmbedding
from opdeck.ops.embedding_training import reference
from opdeck.ops.embedding_training.operators import update
from opdeck.ops.embedding_training.reference import MAX_WIDTH, RULES

from .base import TrainableModule
from .interop.other_libraries import watch_other_libraries
from .interop.replicas import refuse_replicas
from .lookup import Stepping, look_up
from .optimizer import RowOptimizer, checked_settings
from .row_gradients import Gathered
from .table_shard import TableShard
from .table_watcher import TableWatcher

_Self = TypeVar("_Self", bound="TrainableEmbeddingBags")
_VERSION = 1


class _SparseBag(nn.EmbeddingBag):
    sparse = True

    def __init__(self) -> None:
        nn.Module.__init__(self)


class _SparseTables(nn.ParameterList, _SparseBag):
    """DDP takes sparse gradients only for the parameters of torch's own embedding classes."""

    def reset_parameters(self) -> None:
        for table in self:
            nn.init.normal_(table)


class _Moments(nn.Module):
    def __init__(self, shapes: Sequence[torch.Size], device: torch.device) -> None:
        super().__init__()
        for number, shape in enumerate(shapes):
            moment = torch.empty(shape, dtype=torch.float32, device=device)
            self.register_buffer(str(number), on_huge_pages(moment).zero_())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_Moments":
        """They stay fp32 under a cast."""
        probe = fn(torch.empty(0, dtype=torch.float32, device=self._device()))
        is_cast = probe.dtype != torch.float32
        return super()._apply((lambda t: t.to(probe.device)) if is_cast else fn, recurse)

    def _device(self) -> torch.device | None:
        return next((moment.device for moment in self.buffers()), None)


class TrainableEmbeddingBags(TrainableModule):
    """Tables of `(rows, width)`, called like `TableBatchedEmbedding`. They start standard normal.

    With an `optimizer` of "sgd", "adagrad", "rowwise_adagrad" or "adam", each row that got a
    gradient steps once, when the backward pass ends. With None, `weights` get sparse gradients.
    """

    steps: Tensor
    format: Tensor

    def __init__(
        self,
        tables: Iterable[Sequence[int]],
        *,
        optimizer: str | None,
        lr: float = 0.01,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        pooling: str | None = "sum",
        feature_table_map: Iterable[int] | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        _values: Sequence[Tensor] = (),
    ) -> None:
        super().__init__()
        if optimizer is not None and optimizer not in RULES:
            raise ValueError(f"optimizer must be one of {RULES} or None, not {optimizer!r}")
        if dtype not in FLOAT_TYPES:
            raise ValueError(f"dtype must be one of {FLOAT_TYPES}, not {dtype!r}")
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "betas": tuple(betas)}
        checked_settings(settings)
        plan, _ = make_plan([(*shape, 32) for shape in tables], pooling, feature_table_map, None)
        self.pooling, self.feature_table_map = plan.pooling, plan.feature_table_map
        self.weights = _SparseTables() if optimizer is None else nn.ParameterList()
        for number, (rows, width, _) in enumerate(plan.tables):
            if not rows or width > MAX_WIDTH:
                raise ValueError(f"table {number} needs a row, and at most {MAX_WIDTH} columns")
            values = on_huge_pages(torch.empty(rows, width, dtype=dtype, device=device))
            values = values.copy_(_values[number].detach()) if _values else values.normal_()
            self.weights.append(nn.Parameter(values))
        self._rule, device = -1 if optimizer is None else RULES.index(optimizer), values.device
        shapes = reference.moment_shapes(self._tables(), max(self._rule, 0))
        self.moments = _Moments(shapes, device)
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64, device=device))
        self.register_buffer("format", torch.tensor(self._format(), device=device))
        self.optimizer = None if optimizer is None else RowOptimizer(self.weights, settings)
        self.updates = nn.Parameter(
            self.steps.new_empty(0, dtype=torch.float32), optimizer is not None
        )
        self._start_watching()

    @classmethod
    def from_float(
        cls: type[_Self],
        tables: Iterable[sources.FloatTable],
        *,
        pooling: str | None = sources.SUM_UNLESS_MODULES_SAY,
        **options: Any,
    ) -> _Self:
        """Copies tensors, `nn.EmbeddingBag`s or `nn.Embedding`s, with the constructor's options.

        A frozen module or parameter gives a frozen table.
        """
        tables, weights = sources.listed(tables), []
        for number, table in enumerate(tables):
            with naming_table(number):
                weights.append(_trainable_weight(table))
        if weights:
            options = {"dtype": weights[0].dtype, "device": weights[0].device, **options}
        shapes = [weight.shape for weight in weights]
        ours = cls(shapes, pooling=sources.pooling_for(tables, pooling), _values=weights, **options)
        for table, source in zip(ours.weights, weights, strict=True):
            table.requires_grad = source.requires_grad or not isinstance(source, nn.Parameter)
        return ours

    @classmethod
    def from_fbgemm(cls: type[_Self], module: Any, **options: Any) -> _Self:
        """Copies a `SplitTableBatchedEmbeddingBagsCodegen`, with its optimizer's state."""
        settings = fbgemm.training_settings(module) | options
        ours = cls.from_float(module.split_embedding_weights(), **settings)
        states = () if settings["optimizer"] == "sgd" else module.split_optimizer_states()
        theirs = [moment for moments in zip(*states, strict=True) for moment in moments]
        for moment, source in zip(ours.moments.buffers(), theirs, strict=True):
            moment.copy_(source)
        ours.steps.fill_(int(module.iter_cpu))
        return ours

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """In fp32. A bad index or offset raises here, so no row changes."""
        return outside_graphs(self._look_up)(indices, offsets, per_sample_weights)

    def quantize(self, bits: int | Sequence[int] = 8, **options: Any) -> TableBatchedEmbedding:
        """The module for serving. `options` are `TableBatchedEmbedding.from_float`'s."""
        layout: dict[str, Any] = {
            "pooling": self.pooling,
            "feature_table_map": self.feature_table_map,
        }
        tables = [table.detach() for table in self._tables()]
        return TableBatchedEmbedding.from_float(tables, bits, **layout | options)

    def extra_repr(self) -> str:
        rule = RULES[self._rule] if self.optimizer else None
        return f"optimizer={rule!r}, pooling={self.pooling!r}"

    def _tables(self) -> list[Any]:
        # Iterating the list takes 2 µs a table, and a module's `__getattr__` 1 µs.
        return list(self._modules["weights"]._parameters.values())  # type: ignore[union-attr]

    def _look_up(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Tensor:
        tables, updates = self._tables(), self.updates
        trains = [table.requires_grad for table in tables]
        if not any(trains):
            # DDP still waits for the gradient of `updates`.
            anchor = updates if active_ddp_module() else updates.detach()
            return look_up(self, None, indices, offsets, scales, anchor, *tables)
        if self.optimizer is not None:
            refuse_replicas()
            # A hook on a table must get the gradient from autograd.
            if self._watcher.follow(tables) and not any(map(gradient_hooks, tables)):
                if not updates.requires_grad:  # one table has been unfrozen by itself
                    updates.requires_grad = True
                return look_up(self, Stepping(trains), indices, offsets, scales, updates)
        return look_up(self, None, indices, offsets, scales, updates, *tables)

    def _refuse_steps(self, reason: str, owner: object) -> None:
        if self.optimizer is not None:
            self._refusals.append(reason)
            weakref.finalize(owner, self._refusals.remove, reason)

    def _prepare_step(self, gathered: Gathered) -> Callable[[], None]:
        assert self.optimizer
        if self._refusals:
            raise RuntimeError(self._refusals[0])
        settings = self._rule, *checked_settings(self.optimizer.param_groups[0])
        tables, moments = self._tables(), list(self.moments._buffers.values())
        gradients = gathered.joined(tables)

        def step() -> None:
            for gradient in gradients:
                # Every call counts a step, and together they are one.
                steps = self.steps if gradient is gradients[-1] else self.steps.clone()
                update(tables, moments, steps, *gradient, *settings)
                # A graph that has saved one of these tables must now refuse its backward pass.
                torch.autograd.graph.increment_version([tables[t] for t in gradient.features])
            for callback in gathered.after_step:
                callback()

        return step

    def _start_watching(self) -> None:
        watch_other_libraries(tables_step=self.optimizer is not None)
        if self.optimizer is not None:
            self._watcher = TableWatcher(self)
            self._refusals: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        transient = ("_watcher", "_refusals")
        return {key: value for key, value in super().__getstate__().items() if key not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if vars(self).pop("_is_one_shard", None) is not None:  # pickled by release 47f9230
            if self.optimizer is None:
                self.weights = _SparseTables(self.weights)
            else:
                self.weights.requires_grad_(self.updates.requires_grad)
        self._start_watching()

    def _arrays(self, table: int) -> dict[str, Tensor]:
        """A table's rows and moments, by their keys in the state dict."""
        moments = list(self.moments._buffers.items())[table :: len(self.weights)]
        own: dict[str, Any] = {f"moments.{key}": moment for key, moment in moments}
        return {f"weights.{table}": self.weights[table].detach(), **own}

    def _like(self, shapes: Sequence[Sequence[int]], **options: Any) -> "TrainableEmbeddingBags":
        """Tables of zeros that share this module's optimizer."""
        if self.optimizer is None:
            raise ValueError("these tables need an optimizer of their own, and have None")
        options = {"pooling": self.pooling, "feature_table_map": self.feature_table_map, **options}
        zeros, rule = [torch.zeros(())] * len(shapes), RULES[self._rule]
        other = TrainableEmbeddingBags(
            shapes, optimizer=rule, dtype=self.weights[0].dtype, _values=zeros, **options
        )
        other.optimizer = self.optimizer
        other.steps.copy_(self.steps)
        return other

    def _format(self) -> list[int]:
        return [_VERSION, self._rule]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}updates"]

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        self._check_state(state, prefix, self.state_dict())
        state[f"{prefix}updates"] = state.get(f"{prefix}steps", self.steps).new_empty(0).float()
        super()._load_from_state_dict(state, prefix, *rest)

    def _check_state(self, state: Any, prefix: str, entries: dict[str, Tensor]) -> None:
        """It comes first, as torch would load the entries that fit."""
        found = state[f"{prefix}format"].tolist() if f"{prefix}format" in state else self._format()
        if found != self._format():
            self.format.copy_(torch.tensor(self._format()))  # a checkpoint may load in place
            raise ValueError(
                f"the tables' state has version and optimizer {found}, and this module takes "
                f"{self._format()}; the optimizers are numbered from -1: None, {', '.join(RULES)}"
            )
        for name, own in entries.items():
            found = state.get(key := prefix + name, own)
            if found.shape != own.shape:
                raise ValueError(f"{key} has shape {list(found.shape)}, not {list(own.shape)}")
            if isinstance(found, TableShard) and not isinstance(own, TableShard):
                raise ValueError(f"{key} is one rank's shard: load its full_tensor()")


def outside_graphs(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`torch.compiler.disable`, which a program that compiles nothing need not import."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _trainable_weight(table: sources.FloatTable) -> Tensor:
    if not isinstance(table, Tensor):
        if table.max_norm is not None or table.padding_idx is not None or table.scale_grad_by_freq:
            raise ValueError("max_norm, padding_idx and scale_grad_by_freq are not supported")
        return table.weight
    if table.dim() != 2 or not table.is_floating_point():
        raise ValueError(
            f"expected floats of shape [rows, width], not {table.dtype} {list(table.shape)}"
        )
    return table
