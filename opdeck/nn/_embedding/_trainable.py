"""TrainableEmbeddingBags: float tables that their own backward pass updates."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from opdeck._tensors import FLOAT_TYPES, on_huge_pages
from opdeck._torch_internals import active_ddp_module
from opdeck.ops.embedding_training import reference, update
from opdeck.ops.embedding_training.reference import MAX_WIDTH, RULES

from . import _fbgemm, _sources
from ._module import TableBatchedEmbedding
from ._plan import POOLINGS, make_plan, naming_table
from ._row_gradients import Lookup

_Self = TypeVar("_Self", bound="TrainableEmbeddingBags")
_VERSION = 1


class RowOptimizer(torch.optim.Optimizer):
    """Holds the settings, for schedulers. The backward pass has stepped already."""

    def step(self, closure: Any = None) -> Any:
        return None if closure is None else closure()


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


class TrainableEmbeddingBags(nn.Module):
    """Tables of `(rows, width)`, called like `TableBatchedEmbedding`. They start standard normal.

    With an `optimizer` of "sgd", "adagrad", "rowwise_adagrad" or "adam", the backward pass updates
    each row that was looked up, once. With None, `weights` get sparse gradients.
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
        _numbers(settings)
        plan, _ = make_plan([(*shape, 32) for shape in tables], pooling, feature_table_map, None)
        self.pooling, self.feature_table_map = plan.pooling, plan.feature_table_map
        self.weights = nn.ParameterList()
        for number, (rows, width, _) in enumerate(plan.tables):
            if not rows or width > MAX_WIDTH:
                raise ValueError(f"table {number} needs a row, and at most {MAX_WIDTH} columns")
            values = on_huge_pages(torch.empty(rows, width, dtype=dtype, device=device))
            values = values.copy_(_values[number].detach()) if _values else values.normal_()
            self.weights.append(nn.Parameter(values, requires_grad=optimizer is None))
        self._rule, device = -1 if optimizer is None else RULES.index(optimizer), values.device
        shapes = reference.moment_shapes(self._tables(), max(self._rule, 0))
        self.moments = _Moments(shapes, device)
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64, device=device))
        self.register_buffer("format", torch.tensor(self._format(), device=device))
        self.optimizer = None if optimizer is None else RowOptimizer(self.weights, settings)
        # Empty, and in no state dict. It stands for the tables in autograd and in freezing.
        self.updates = nn.Parameter(
            self.steps.new_empty(0, dtype=torch.float32), optimizer is not None
        )
        self._is_one_shard = False

    @classmethod
    def from_float(
        cls: type[_Self],
        tables: Iterable[_sources.FloatTable],
        *,
        pooling: str | None = _sources.SUM_UNLESS_MODULES_SAY,
        **options: Any,
    ) -> _Self:
        """Copies tensors, `nn.EmbeddingBag`s or `nn.Embedding`s, with the constructor's options."""
        tables, weights = _sources.listed(tables), []
        for number, table in enumerate(tables):
            with naming_table(number):
                weights.append(_trainable_weight(table))
        if weights:
            options = {"dtype": weights[0].dtype, "device": weights[0].device, **options}
        shapes = [weight.shape for weight in weights]
        return cls(
            shapes, pooling=_sources.pooling_for(tables, pooling), _values=weights, **options
        )

    @classmethod
    def from_fbgemm(cls: type[_Self], module: Any, **options: Any) -> _Self:
        """Copies a `SplitTableBatchedEmbeddingBagsCodegen`, with its optimizer's state."""
        settings = _fbgemm.training_settings(module) | options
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
        if self.optimizer is None:
            leaves = self._tables()
        else:
            leaves, wrapper = [self.updates], active_ddp_module()
            is_copied = wrapper and wrapper.process_group.size() > 1 and not self._is_one_shard
            if is_copied and self.updates.requires_grad:
                raise RuntimeError(
                    "under DistributedDataParallel, each rank would update its own copy of the "
                    "tables: use optimizer=None, or freeze them with requires_grad_(False)"
                )
        if per_sample_weights is not None and per_sample_weights.dtype is torch.float64:
            per_sample_weights = per_sample_weights.float()
        return _look_up(self, indices, offsets, per_sample_weights, *leaves)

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
        return list(self.weights._parameters.values())  # iterating the list takes 2 µs a table

    def _request(self, *tensors: Tensor | None) -> tuple[Any, ...]:
        return list(self.feature_table_map), *tensors, POOLINGS.index(self.pooling)

    def _update(self, tables: list[Tensor], grad: Tensor, *request: Tensor | None) -> None:
        assert self.optimizer
        state = tables, list(self.moments._buffers.values()), self.steps
        numbers = _numbers(self.optimizer.param_groups[0])
        update(*state, grad, *self._request(*request), self._rule, *numbers)

    def _arrays(self, table: int) -> dict[str, Tensor]:
        """A table's rows and moments, by their keys in the state dict."""
        moments = list(self.moments._buffers.items())[table :: len(self.weights)]
        own: dict[str, Any] = {f"moments.{key}": moment for key, moment in moments}
        return {f"weights.{table}": self.weights[table].detach(), **own}

    def _like(self, shapes: Sequence[Sequence[int]], **options: Any) -> "TrainableEmbeddingBags":
        """Tables of zeros with this module's settings."""
        if self.optimizer is None:
            raise ValueError("these tables need an optimizer of their own, and have None")
        options = {"pooling": self.pooling, "feature_table_map": self.feature_table_map, **options}
        zeros, rule = [torch.zeros(())] * len(shapes), RULES[self._rule]
        other = TrainableEmbeddingBags(
            shapes, optimizer=rule, dtype=self.weights[0].dtype, _values=zeros, **options
        )
        assert other.optimizer
        other.optimizer.param_groups[0] |= {
            key: value for key, value in self.optimizer.param_groups[0].items() if key != "params"
        }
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
            if (key := prefix + name) in state and state[key].shape != own.shape:
                raise ValueError(f"{key} has shape {list(state[key].shape)}, not {list(own.shape)}")


def _look_up(*args: Any) -> Tensor:
    apply = torch.compiler.disable(Lookup.apply) if torch.compiler.is_compiling() else Lookup.apply
    return apply(*args)


def _numbers(group: dict[str, Any]) -> list[float]:
    numbers = [
        float(n) for n in (group["lr"], group["eps"], group["weight_decay"], *group["betas"])
    ]
    if len(numbers) != 5 or not all(0 <= n < math.inf for n in numbers) or max(numbers[3:]) >= 1:
        raise ValueError(
            f"lr, eps and weight_decay must be finite and from 0 up, and betas below 1: {numbers}"
        )
    return numbers


def _trainable_weight(table: _sources.FloatTable) -> Tensor:
    if not isinstance(table, Tensor):
        if table.max_norm is not None or table.padding_idx is not None or table.scale_grad_by_freq:
            raise ValueError("max_norm, padding_idx and scale_grad_by_freq are not supported")
        return table.weight
    if table.dim() != 2 or not table.is_floating_point():
        raise ValueError(
            f"expected floats of shape [rows, width], not {table.dtype} {list(table.shape)}"
        )
    return table
