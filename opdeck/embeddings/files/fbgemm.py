"""Reads FBGEMM's modules for inference and for training, without importing FBGEMM."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opdeck.ops.embedding.layout import HEADER_BYTES

if TYPE_CHECKING:
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen as InferenceModule,
    )
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        SplitTableBatchedEmbeddingBagsCodegen as TrainingModule,
    )

Arguments = dict[str, Any]  # to be passed on by keyword

_RULES = {
    "exact_sgd": "sgd",
    "exact_adagrad": "adagrad",
    "exact_row_wise_adagrad": "rowwise_adagrad",
    "adam": "adam",
}
_BITS = {"int2": 2, "int4": 4, "int8": 8, "fp16": 16, "fp32": 32}
_OUTPUTS = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}  # by SparseType.as_int()


def serving_arguments(module: "InferenceModule") -> Arguments:
    """The arguments of `from_quantized` that give what an FBGEMM inference module gives."""
    if not hasattr(module, "split_embedding_weights_with_scale_bias"):
        raise TypeError(
            f"expected an IntNBitTableBatchedEmbeddingBagsCodegen, not {type(module).__name__}"
        )
    kinds = [spec[3].value for spec in module.embedding_specs]
    obstacles = (
        (not module.weight_initialized, "has no weights yet"),
        (set(kinds) - set(_BITS), f"has tables of {sorted(set(kinds) - set(_BITS))}"),
        (module.output_dtype not in _OUTPUTS, "has a quantized output"),
        (module.scale_bias_size_in_bytes != HEADER_BYTES, "has scales that are not fp16"),
        (getattr(module, "reverse_qparam", False), "has reverse_qparam set"),
    )
    for applies, cause in obstacles:
        if applies:
            raise ValueError(f"cannot convert an FBGEMM module that {cause}")
    return {
        "tables": module.split_embedding_weights(),
        "bits": [_BITS[kind] for kind in kinds],
        "widths": [spec[2] for spec in module.embedding_specs],
        "pooling": module.pooling_mode.name.lower(),
        "feature_table_map": module.feature_table_map,
        "index_remapping": _remappings(module),
        "output_dtype": _OUTPUTS[module.output_dtype],
    }


def _remappings(module: "InferenceModule") -> list[Tensor | None] | None:
    """One for each table. FBGEMM itself applies its n-th remapping to the n-th feature."""
    maps = _maps(module)
    features = module.feature_table_map
    tables = features if len(maps) == len(features) else range(len(maps))
    by_table: dict[int, Tensor] = {}
    for table, mapping in zip(tables, maps, strict=True):
        if not torch.equal(by_table.setdefault(table, mapping), mapping):
            raise ValueError(f"cannot convert different remappings for the one table {table}")
    return [by_table[t] if len(by_table[t]) else None for t in sorted(by_table)] or None


def _maps(module: "InferenceModule") -> list[Tensor]:
    """The module's index remappings, in its own order. An empty tensor means no remapping."""
    if module.index_remappings_array.numel():
        sizes = module.index_remappings_array_offsets.diff().tolist()
        return list(module.index_remappings_array.split(sizes))
    host_map, device_map = module.index_remapping_hash_table_cpu, module.index_remapping_hash_table
    if host_map is None and not device_map.numel():
        return []
    # A hash table cannot be listed, so look up every index.
    limits = dict(zip(module.feature_table_map, module.original_rows_per_table, strict=True))
    sizes = [int(limits[table]) for table in sorted(limits)]
    indices = torch.cat([torch.arange(size) for size in sizes]).to(device_map)
    offsets = torch.tensor([0, *accumulate(sizes)]).to(device_map)
    if host_map is not None:
        return list(host_map.lookup(indices.int(), offsets.int()).split(sizes))
    starts = module.index_remapping_hash_table_offsets
    rows = torch.ops.fbgemm.pruned_hashmap_lookup(indices, offsets, device_map, starts)
    return list(rows.split(sizes))


def training_arguments(module: "TrainingModule") -> Arguments:
    """The options of `TrainableEmbeddingBags` that step as this module does."""
    rule, given = _RULES.get(str(module.optimizer.value)), module.optimizer_args
    if rule is None or given.gradient_clipping or given.max_norm or given.weight_decay_mode > 1:
        raise ValueError(
            f"cannot convert this FBGEMM module, whose optimizer is {module.optimizer}: opdeck "
            f"supports {', '.join(_RULES)}, with no clipping, no max_norm and only L2 weight decay"
        )
    # FBGEMM's SGD and Adagrad ignore the decay, as its row-wise Adagrad does without a mode.
    decays = rule == "adam" or (rule == "rowwise_adagrad" and given.weight_decay_mode == 1)
    return {
        "optimizer": rule,
        "lr": module.get_learning_rate(),
        "eps": given.eps,
        "betas": (given.beta1, given.beta2),
        "weight_decay": given.weight_decay if decays else 0.0,
        "pooling": module.pooling_mode.name.lower(),
        "feature_table_map": module.feature_table_map,
    }


def training_state(module: "TrainingModule", rule: str | None) -> tuple[list[Tensor], int]:
    """Each table's first moment and then each one's second, and the count of steps."""
    states = () if rule == "sgd" else module.split_optimizer_states()
    return [each for moments in zip(*states, strict=True) for each in moments], int(module.iter_cpu)
