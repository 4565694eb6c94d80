"""Quantizes and shards a float checkpoint while transformers loads it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps

from opdeck.inject.injection import finish
from opdeck.inject.quantize.planning import left_out, plan_quantization, warn_of_floats
from opdeck.inject.quantize.quantizing import Quantizer
from opdeck.integrations.transformers.config import QuantizationConfig
from opdeck.nn.layers import float_class, matrices, matrix_names
from opdeck.parallel.parallelize import local_shard_ranges, shard_model
from opdeck.parallel.shards.spec import take_shard

from .expected import Expected, kept_in_fp32, tie_early
from .inventory import refuse_codes
from .loader import Loader
from .mapped_pages import MappedPages


class FromFloat(Loader, ConversionOps):
    """A conversion op that shards each tensor, and quantizes the modules loaded before it.

    Because it stays one tensor behind, transformers checks shapes and ties weights as for a float
    model. A weight that the checkpoint lacks never arrives, and so stays in float.
    """

    def _prepare(self, config: QuantizationConfig, files: list[str]) -> None:
        model, self._observer = self.model, config.load_options.observer
        self._is_quantizing = config.quantize is not None
        refuse_codes(model, files)
        tie_early(model)
        self._excluded = left_out(model, config.exclude if config.quantize else ())
        is_kept = kept_in_fp32(model)
        kept = self._excluded | {
            m for name, m in model.named_modules() if is_kept(f"{name}.weight")
        }
        mode, for_gguf = config.quantize, config.load_options.for_gguf
        self._plan = plan_quantization(model, mode, kept, for_gguf=for_gguf) if mode else {}
        if config.quantize and not self._plan:
            raise ValueError("the model has no linear layer left to quantize")
        self._shapes = {name: p.shape for name, p in model.named_parameters(remove_duplicate=False)}
        with torch.device("cpu"):
            shard_model(model, self._parallel, for_quantization=self._is_quantizing)
        self._shards = local_shard_ranges(model)
        self._expected = Expected(model)
        self._quantizer = Quantizer(model, self._plan)
        self._planned_as = {  # by parameter name
            f"{holder}.{matrix}": name
            for name in self._plan
            for holder in self._quantizer.holders(name)
            for matrix in matrix_names(model.get_submodule(holder))
        }
        modules = map(model.get_submodule, self._plan)
        self._matrices = sum(len(matrix_names(module)) for module in modules)
        self._arrived: set[str] = set()
        self._stored: set[str] = set()
        self._waiting: dict[str, str] = {}  # the parameter that came, by planned name
        self._classes: dict[nn.Module, type] = {}
        self._pages = MappedPages(files)
        self._error: Exception | None = None

    def _leave_offloaded(self, modules: list[str]) -> None:
        prefixes = tuple(f"{name}." if name else "" for name in modules)
        offloaded = {p for name, p in self._planned_as.items() if name.startswith(prefixes)}
        self._planned_as = {n: p for n, p in self._planned_as.items() if p not in offloaded}

    def takes(self, name: str) -> bool:
        """transformers asks about every tensor of the checkpoint before it reads the first."""
        self._stored.add(name)
        return (name in self._planned_as or name in self._shards) and name not in self._arrived

    def element_size(self, name: str, parameter: Tensor) -> float:
        if name not in self._planned_as:
            return parameter.element_size()
        precisions = self._plan[self._planned_as[name]]
        return max(precision.element_size for precision in precisions)

    def convert(
        self, input_dict: dict[str, Tensor | list[Tensor]], **kwargs: Any
    ) -> dict[str, Tensor]:
        # transformers would report an error here only as "issues during automatic conversion".
        try:
            self._quantize_loaded_modules()
        except (TypeError, ValueError) as error:
            self._error, self._planned_as, self._waiting = error, {}, {}
        tensors = {
            n: value[0] if isinstance(value, list) else value for n, value in input_dict.items()
        }
        for name, tensor in tensors.items():
            self._arrived.add(name)
            if name in self._shards and tensor.shape == self._shapes[name]:
                dim, ranges = self._shards[name]
                tensors[name] = take_shard(tensor, dim, ranges)
            if planned := self._planned_as.get(name):
                holders = self._quantizer.holders(planned)
                # If the checkpoint has both tied weights, transformers decides whether to tie them.
                is_alone = len({f"{holder}.weight" for holder in holders} & self._stored) <= 1
                # It also fills in a tie's source that is not stored, and needs floats for that.
                if is_alone and name not in self.model.all_tied_weights_keys:
                    self._waiting[planned] = name
            self._pages.count(tensor.nbytes)
        return tensors

    def _quantize_loaded_modules(self) -> None:
        for planned, name in self._waiting.items():
            if name.endswith(".weight"):
                for holder in self._quantizer.holders(planned):
                    self.model.get_submodule(holder).weight = self.model.get_parameter(name)
        while ready := next(filter(self._quantizer.is_ready, self._waiting), None):
            del self._waiting[ready]
            self._quantize(ready)
            for module in map(self.model.get_submodule, self._quantizer.holders(ready)):
                if module._buffers and module not in self._classes:
                    # transformers will fill its buffers in, by its class.
                    self._classes[module] = type(module)
                    module.__class__ = float_class(module)

    def _quantize(self, name: str) -> None:
        module = self.model.get_submodule(name)
        floats = matrices(module) if self._observer else {}
        self._quantizer.quantize(name)
        for matrix in matrix_names(module):
            getattr(module, matrix)._is_hf_initialized = True
            if self._observer:
                label = f"{name}.{matrix}".removesuffix(".weight")
                self._observer(label, floats[matrix], getattr(module, matrix), self._matrices)

    def _inject(self) -> None:
        if self._error:
            raise self._error
        model = self.model
        for module, kind in self._classes.items():
            module.__class__ = kind
        # The ties are final now, and may differ from the plan's: T5 v1.1 has an untied head.
        names = {name.rpartition(".")[0]: planned for name, planned in self._planned_as.items()}
        loaded = {id(model.get_parameter(name)) for name in self._arrived}
        self._quantizer.replan({name: self._plan[planned] for name, planned in names.items()})
        for name in sorted(names, key=lambda name: name != names[name]):
            module = model.get_submodule(name)
            weights = [getattr(module, matrix) for matrix in matrix_names(module)]
            if any(type(weight) is not nn.Parameter for weight in weights):
                continue
            if all(id(weight) in loaded and _was_loaded(weight) for weight in weights):
                self._quantize(name)
            else:
                self._excluded.add(module)  # it is new, and there to be trained
        self._expected.check_shapes(model.config.name_or_path)
        finish(model)
        if self._is_quantizing:
            warn_of_floats(model, self._excluded)


def _was_loaded(weight: nn.Parameter) -> bool:
    """False for a weight that was reinitialized under `ignore_mismatched_sizes`."""
    return getattr(weight, "_is_hf_initialized", False)
