"""TrainableEmbeddingBags: float tables with a fused optimizer."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from opdeck._migrations.table_pickles import upgrade_trainable
from opdeck._utils.tensors import FLOAT_TYPES, on_huge_pages
from opdeck._utils.torch_internals import active_ddp_module, gradient_hooks
from opdeck.embeddings.files import fbgemm
from opdeck.embeddings.plan import Plan, make_plan, naming_table
from opdeck.embeddings.serving import sources
from opdeck.embeddings.serving.table_batched import TableBatchedEmbedding
from opdeck.ops.embedding_training.operators import update
from opdeck.ops.embedding_training.reference import MAX_WIDTH, RULES, moment_shapes

from .base import TrainableModule, outside_graphs, refuse_replicas
from .lookup import FusedStep, look_up
from .optimizer import RowOptimizer, checked_settings
from .patches import install_table_patches
from .row_gradients import PendingGradients
from .table_shard import TableShard
from .table_watcher import TableWatcher

if TYPE_CHECKING:
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        SplitTableBatchedEmbeddingBagsCodegen,
    )

_Self = TypeVar("_Self", bound="TrainableEmbeddingBags")
_STATE_VERSION = 1
_NO_RULE = -1


class _SparseBag(nn.EmbeddingBag):
    sparse = True

    def __init__(self) -> None:
        nn.Module.__init__(self)


class _SparseTables(nn.ParameterList, _SparseBag):
    """DDP takes sparse gradients only for the parameters of torch's own embedding classes."""

    def reset_parameters(self) -> None:
        for table in self:
            nn.init.normal_(table)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type, tuple[list[Tensor]]]:
        return nn.ParameterList, (list(self),)


class TrainableEmbeddingBags(TrainableModule):
    """Float embedding tables for training, which are looked up in one call.

    It replaces FBGEMM's `SplitTableBatchedEmbeddingBagsCodegen`. The constructor draws the rows
    from a standard normal distribution.

    With a fused optimizer, each backward pass is one step, which is taken when the pass has ended.
    A row is updated once, with the sum of its gradients, and the result does not depend on the
    number of threads. The tables' `grad` stays None, so another optimizer over `model.parameters()`
    skips them. `requires_grad_(False)` freezes the module or one of its `weights`. These cases are
    also handled:

    - Several lookups, and activation checkpointing of either kind, give one step.
    - The gradient of a direct use of `weights[i]`, such as a tied head, joins the step. A dense
      gradient updates every row, and takes memory of the table's size.
    - `backward(inputs=...)` updates only the tables among its inputs.
    - `autograd.grad` updates nothing. A table among its inputs gets a sparse gradient.
    - A backward pass that raises updates nothing.
    - A loss that `GradScaler` or DeepSpeed's fp16 mode has scaled raises, and updates nothing,
      since a scaler unscales only after the pass. Accelerate and Lightning use these for fp16.
    - Under compiled autograd, a pass that reaches the tables runs eagerly, and a lookup inside a
      reentrant checkpoint raises.

    torch has no hooks for some of this. The first tables with a fused optimizer therefore patch
    autograd's entry point, `GradScaler.scale`, `Optimizer.add_param_group`, and the constructors of
    DDP and DeepSpeed's engine. If an installed release has moved one of these, the tables raise an
    error that names it, at construction or at their first step. `optimizer=None` still works.

    The state dict has `weights.N`, `moments.N`, `steps` and `format`. A state for other shapes or
    another optimizer is refused before anything is loaded.

    Args:
        tables: Each table's `(rows, width)`. The width is at most 4,096.
        optimizer: The fused optimizer: "sgd", "adagrad", "rowwise_adagrad" or "adam". With None,
            `weights` get sparse gradients, as those of `nn.EmbeddingBag(sparse=True)` do.
        lr: The learning rate.
        eps: The term that Adagrad and Adam add to their denominator.
        betas: Adam's decay rates. Its bias correction counts the module's steps, as FBGEMM's does,
            and not those of each row.
        weight_decay: It applies only to the rows that were looked up. It is added to the gradient,
            except for Adam, where it is decoupled as in AdamW.
        pooling: As for `TableBatchedEmbedding`.
        feature_table_map: As for `TableBatchedEmbedding`.
        dtype: float32, or float16 or bfloat16 with stochastic rounding. The moments and the results
            are always float32.
        device: The device for the tables.
    """

    weights: nn.ParameterList
    """The tables, each `[rows, width]`."""
    moments: nn.Module
    """Its buffers are the optimizer's first moment of each table, then the second of each."""
    steps: Tensor
    """The number of steps that the fused optimizer has taken."""
    format: Tensor
    """The version of the state dict, and the optimizer's number."""
    _watcher: TableWatcher  # only with an optimizer

    _DERIVED = ("_watcher",)
    _upgrade = staticmethod(upgrade_trainable)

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
        checked_settings(lr, eps, weight_decay, betas)
        tables = list(tables)
        if any(_is_not_a_shape(table) for table in tables):
            raise TypeError("each table must be (rows, width); from_float takes tensors")
        plan = _plan_of(tables, pooling, feature_table_map)
        self.pooling, self.feature_table_map = plan.pooling, plan.feature_table_map
        self._rule = _NO_RULE if optimizer is None else RULES.index(optimizer)

        self.weights = nn.ParameterList()
        for number, (rows, width, _) in enumerate(plan.tables):
            if not rows or width > MAX_WIDTH:
                raise ValueError(f"table {number} needs a row, and at most {MAX_WIDTH} columns")
            values = on_huge_pages(torch.empty(rows, width, dtype=dtype, device=device))
            if _values:
                values.copy_(_values[number].detach())
            else:
                values.normal_()
            self.weights.append(nn.Parameter(values))
        device = values.device
        self.moments = nn.Module()
        for number, shape in enumerate(moment_shapes(self._tables(), max(self._rule, 0))):
            moment = torch.empty(shape, dtype=torch.float32, device=device)
            self.moments.register_buffer(str(number), on_huge_pages(moment).zero_())
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64, device=device))
        self.register_buffer("format", torch.tensor(self._format(), device=device))

        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "betas": tuple(betas)}
        self.optimizer = None if optimizer is None else RowOptimizer(self.weights, settings)
        self.updates = nn.Parameter(
            self.steps.new_empty(0, dtype=torch.float32), requires_grad=optimizer is not None
        )
        self._derive()

    def _derive(self) -> None:
        install_table_patches(tables_step=self.optimizer is not None)
        if self.optimizer is not None:
            self._watcher = TableWatcher(self)
        elif not isinstance(self.weights, _SparseTables):
            self.weights = _SparseTables(self.weights)

    @classmethod
    def from_float(
        cls: type[_Self],
        tables: Iterable[sources.FloatTable],
        *,
        pooling: str | None = sources.DEFAULT_POOLING,
        **options: Any,
    ) -> _Self:
        """Copy existing tables. A frozen module or parameter gives a frozen table.

        Args:
            tables: Float tensors `[rows, width]`, or `nn.EmbeddingBag` or `nn.Embedding` modules
                without `max_norm`, `padding_idx` and `scale_grad_by_freq`.
            pooling: As for the constructor. By default, bags keep their `mode`.
            **options: The constructor's, of which `optimizer` is required. `dtype` and `device`
                default to those of the first table.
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
    def from_fbgemm(
        cls: type[_Self], module: "SplitTableBatchedEmbeddingBagsCodegen", **options: Any
    ) -> _Self:
        """Copy a `SplitTableBatchedEmbeddingBagsCodegen`, with its optimizer's state and settings.

        FBGEMM's SGD and Adagrad ignore `weight_decay`, so it is not copied for them. On a CPU,
        FBGEMM's row-wise Adagrad also ignores it for a table with one feature, where opdeck applies
        it. `options` are the constructor's, and override the module's settings.
        """
        options = fbgemm.training_arguments(module) | options
        ours = cls.from_float(module.split_embedding_weights(), **options)
        moments, steps = fbgemm.training_state(module, options["optimizer"])
        for moment, source in zip(ours._moments(), moments, strict=True):
            moment.copy_(source)
        ours.steps.fill_(steps)
        return ours

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Look up a request, as `TableBatchedEmbedding.forward` does. The result is float32.

        A call takes fewer than `2**31` indices. A bad index or offset raises here, which waits for
        the device. In a captured graph it is a device-side assertion, so the CPU's graphs cannot
        capture the call. `per_sample_weights` may require a gradient, and the call then saves a
        copy of the rows that it read. On a CPU or GPU, time and memory grow with the number of
        indices and not with the tables' size. A device with no kernel takes time in proportion to
        the indices times the number of tables.
        """
        return outside_graphs(self._look_up)(indices, offsets, per_sample_weights)

    def quantize(self, bits: int | Sequence[int] = 8, **options: Any) -> TableBatchedEmbedding:
        """Return these tables as a `TableBatchedEmbedding`. `options` go to its `from_float`."""
        options = {"pooling": self.pooling, "feature_table_map": self.feature_table_map, **options}
        tables = [table.detach() for table in self._tables()]
        return TableBatchedEmbedding.from_float(tables, bits, **options)

    def extra_repr(self) -> str:
        rule = RULES[self._rule] if self.optimizer else None
        return f"optimizer={rule!r}, pooling={self.pooling!r}"

    @property
    def _plan(self) -> Plan:
        shapes = [table.shape for table in self._tables()]
        return _plan_of(shapes, self.pooling, self.feature_table_map)

    # A small step is mostly Python. So these read the module's own dicts: its `__getattr__` takes
    # 1 µs, and iterating a ParameterList 2 µs a table.

    def _tables(self) -> list[Tensor]:
        return [*self._modules["weights"]._parameters.values()]  # type: ignore[union-attr]

    def _moments(self) -> list[Tensor]:
        return [*self._modules["moments"]._buffers.values()]  # type: ignore[union-attr]

    def _look_up(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Tensor:
        tables, updates = self._tables(), self._parameters["updates"]
        assert updates is not None
        trains = [table.requires_grad for table in tables]
        if not any(trains):
            # DDP still waits for the gradient of `updates`.
            anchor = updates if active_ddp_module() else updates.detach()
            return look_up(self, None, indices, offsets, scales, anchor, *tables)
        if self.optimizer is not None:
            refuse_replicas()
            # A hook on a table must get the gradient from autograd.
            if self._watcher.follow(tables) and not any(map(gradient_hooks, tables)):
                if not updates.requires_grad:  # a single table has been unfrozen
                    updates.requires_grad = True
                return look_up(self, FusedStep(trains), indices, offsets, scales, updates)
        return look_up(self, None, indices, offsets, scales, updates, *tables)

    def _prepare_step(self, gathered: PendingGradients) -> Callable[[], None]:
        assert self.optimizer
        self._watcher.check_step()
        group = self.optimizer.param_groups[0]
        settings = checked_settings(
            group["lr"], group["eps"], group["weight_decay"], group["betas"]
        )
        tables, moments, steps = self._tables(), self._moments(), self._buffers["steps"]
        assert steps is not None
        gradients = gathered.joined(tables)
        self.optimizer.mark_stepped()

        def step() -> None:
            for gradient in gradients:
                # Each call increments its counter, but all calls together are one step.
                count = steps if gradient is gradients[-1] else steps.clone()
                update(tables, moments, count, *gradient, self._rule, *settings)
                # A graph that has saved one of these tables must now refuse its backward pass.
                increment_version([tables[number] for number in gradient.features])
            for callback in gathered.after_step:
                callback()

        return step

    def _refuse_steps(self, reason: str, owner: nn.Module) -> None:
        if self.optimizer is not None:
            self._watcher.refuse_steps(reason, owner)

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        """The moments stay fp32 under a cast."""
        probe = fn(self.steps.new_empty(0, dtype=torch.float32))
        kept = set() if probe.dtype is torch.float32 else set(self._moments())
        return super()._apply(lambda t: t.to(probe.device) if t in kept else fn(t), recurse)

    def _table_state(self, table: int) -> dict[str, Tensor]:
        """A table's rows and moments, by their keys in the state dict."""
        moments = self._moments()
        own = {f"moments.{n}": moments[n] for n in range(table, len(moments), len(self.weights))}
        return {f"weights.{table}": self.weights[table].detach(), **own}

    def _zeros_like(
        self, shapes: Sequence[Sequence[int]], **options: Any
    ) -> "TrainableEmbeddingBags":
        """Tables of zeros that share this module's optimizer."""
        if self.optimizer is None:
            raise ValueError("sharded and cached tables need a fused optimizer, not optimizer=None")
        options = {"pooling": self.pooling, "feature_table_map": self.feature_table_map, **options}
        zeros, rule = [torch.zeros((), device="cpu")] * len(shapes), RULES[self._rule]
        other = TrainableEmbeddingBags(
            shapes, optimizer=rule, dtype=self.weights[0].dtype, _values=zeros, **options
        )
        other.optimizer = self.optimizer
        other.steps.copy_(self.steps)
        return other

    def _format(self) -> list[int]:
        return [_STATE_VERSION, self._rule]

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}updates"]

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        self._check_state(state, prefix, self.state_dict())
        state[f"{prefix}updates"] = state.get(f"{prefix}steps", self.steps).new_empty(0).float()
        super()._load_from_state_dict(state, prefix, *rest)

    def _check_state(
        self, state: Mapping[str, Tensor], prefix: str, entries: Mapping[str, Tensor]
    ) -> None:
        """Runs before anything is loaded, since torch would load the entries that do fit."""
        found = state[f"{prefix}format"].tolist() if f"{prefix}format" in state else self._format()
        if found != self._format():
            self.format.copy_(torch.tensor(self._format()))  # a checkpoint may load in place
            raise ValueError(
                f"the tables' state has version and optimizer {found}, and this module takes "
                f"{self._format()}; the optimizers are numbered from -1: None, {', '.join(RULES)}"
            )
        for name, own in entries.items():
            stored = state.get(key := prefix + name, own)
            if stored.shape != own.shape:
                raise ValueError(f"{key} has shape {list(stored.shape)}, not {list(own.shape)}")
            if isinstance(stored, TableShard) and not isinstance(own, TableShard):
                raise ValueError(f"{key} is one rank's shard: load its full_tensor()")


def _is_not_a_shape(table: object) -> bool:
    if isinstance(table, Tensor):
        return table.shape != (2,)
    return not isinstance(table, Sized) or len(table) != 2


def _plan_of(
    shapes: Iterable[Sequence[int]], pooling: str | None, feature_table_map: Iterable[int] | None
) -> Plan:
    return make_plan([(*shape, 32) for shape in shapes], pooling, feature_table_map, None)[0]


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
