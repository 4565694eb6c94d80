"""Validates a checkpoint's `quantization_config`.

The same tools write GPTQ and AWQ checkpoints, so those two formats share their settings.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from .format import Settings

_BITS = ("bits", "w_bit", "wbits")
_GROUP_SIZE = ("group_size", "q_group_size", "groupsize")
_FORMAT = ("format", "checkpoint_format", "version")
_READ = {*_BITS, *_GROUP_SIZE, *_FORMAT, "sym", "zero_point", "desc_act", "static_groups"}
_READ |= {"quant_method", "method", "pack_dtype", "backend", "dynamic", "data_type"}
# These say how the codes were chosen, which layers have them, or how another runtime should run.
_HARMLESS_WORDS = (
    # AutoGPTQ and GPTQModel
    "damp_percent damp_auto_increment true_sequential act_group_aware hyb_act mse gptaq foem v2 "
    "v2_alpha meta lm_head model_name_or_path model_file_base_name activation device pack_impl "
    "parallel_packing offload_to_disk offload_to_disk_path fallback failsafe hessian "
    "mock_quantization "
    # transformers, Optimum and AutoAWQ
    "tokenizer dataset batch_size pad_token_id model_seqlen block_name_to_quantize "
    "module_name_preceding_first_block modules_in_block_to_quantize modules_to_not_convert "
    "cache_block_outputs max_input_length use_cuda_fp16 use_exllama disable_exllama "
    "disable_exllamav2 exllama_config do_fuse fuse_max_seq_len modules_to_fuse "
    # AutoRound
    "provider autoround_version iters lr minmax_lr nsamples n_samples seqlen amp train_bs "
    "gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input "
    "use_quant_input low_gpu_mem_usage scale_dtype quant_block_list to_quant_block_names "
    "act_bits act_data_type act_group_size act_sym act_dynamic static_kv_dtype "
    "static_kv_granularity static_attention_dtype static_attention_granularity"
)
_KNOWN = {*_READ, *_HARMLESS_WORDS.split()}


class Scheme(NamedTuple):
    """How some of a GPTQ or AWQ checkpoint's layers are quantized."""

    bits: int
    group_size: int | None  # -1: a whole row. None: the settings do not say.
    is_symmetric: bool
    is_act_order: bool

    def size_of(self, groups: int, width: int) -> int | None:
        """The group size, or None if this scheme does not divide `width` into that many groups."""
        size = self.group_size or -(-width // groups)
        size = width if size < 0 else min(size, width)
        return size if -(-width // size) == groups else None


def refuse_unknown(settings: Settings, known: Collection[str], owner: str) -> None:
    """Raises for a setting that is not in `known`, unless it is empty or switched off."""
    if not isinstance(settings, Mapping):
        raise ValueError(f"{owner} settings must be a JSON object, not {settings!r}")
    for name, value in settings.items():
        if value and name not in known:
            raise ValueError(
                f"opdeck does not apply {owner} setting {name}, which may change the result"
            )


def check_shared(settings: Settings, owner: str) -> None:
    """The checks that GPTQ and AWQ have in common. `owner` names the format in errors."""
    if len(packings := packings_of(settings)) > 1:
        raise ValueError(f"its settings contradict each other on the format: {sorted(packings)}")
    for each in _with_overrides(settings):
        refuse_unknown(each, _KNOWN, owner)
        for name, wanted in (
            ("pack_dtype", "int32"),
            ("method", settings["quant_method"]),
            ("data_type", "int"),
        ):
            if wanted not in str(each.get(name) or wanted).lower():
                raise ValueError(f"opdeck reads {owner} {name} {wanted}, not {each[name]}")


def packings_of(settings: Settings) -> set[str]:
    """Every packing format that the settings name. Valid settings name at most one."""
    labels = [each.get(name) for each in _with_overrides(settings) for name in _FORMAT]
    if settings.get("backend") == "llm-awq":
        labels.append("llm-awq")
    return {str(label).lower() for label in labels if label}


def schemes_of(settings: Settings) -> list[Scheme]:
    """The model's scheme, then those of the `dynamic` overrides.

    Shapes tell which one a layer has.
    """
    return list(dict.fromkeys(map(_scheme, _with_overrides(settings))))


def _with_overrides(settings: Settings) -> list[Settings]:
    """The settings, and a merged copy of them for each pattern in `dynamic`."""
    dynamic = settings.get("dynamic") or {}
    if not isinstance(dynamic, dict) or not all(isinstance(v, dict) for v in dynamic.values()):
        raise ValueError("its setting dynamic must give an object of settings for each pattern")
    merged = [settings]
    for overrides in dynamic.values():
        replaced: list[str] = []
        for synonyms in (_BITS, _GROUP_SIZE):
            if overrides.keys() & synonyms:
                replaced += synonyms
        merged.append({n: v for n, v in settings.items() if n not in replaced} | overrides)
    return merged


def _scheme(settings: Settings) -> Scheme:
    bits, size = _agreed(settings, _BITS), _agreed(settings, _GROUP_SIZE)
    if bits is None and settings["quant_method"] == "awq":
        bits = 4
    if type(bits) is not int:
        raise ValueError(f"its setting bits must be a whole number, not {bits!r}")
    if size is not None and (type(size) is not int or not (size > 0 or size == -1)):
        raise ValueError(f"its setting group_size must be positive or -1, not {size!r}")
    meta = settings.get("meta") or {}
    is_static = _flag(settings, "static_groups") or _flag(meta, "static_groups")
    is_symmetric = _flag(settings, "sym", default=not _flag(settings, "zero_point"))
    # Static groups are made before the columns are sorted, and so stay contiguous.
    return Scheme(bits, size, is_symmetric, _flag(settings, "desc_act") and not is_static)


def _flag(settings: Settings, name: str, *, default: bool = False) -> bool:
    if (value := settings.get(name)) not in (None, False, True):
        raise ValueError(f"its setting {name} must be true or false, not {value!r}")
    return default if value is None else bool(value)


def _agreed(settings: Settings, synonyms: tuple[str, ...]) -> object:
    """The value of a setting that has several names, which must not contradict each other."""
    given = {name: settings[name] for name in synonyms if settings.get(name) is not None}
    first, *others = given.values() or [None]
    if any(value != first for value in others):
        raise ValueError(f"its settings contradict each other: {given}")
    return first
