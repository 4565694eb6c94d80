"""The keys for recurrent layers, which keep a state of fixed size in place of a KV cache."""

from .attention import FULL
from .part import Reading, Size, Writing, unwritable

LINEAR = "linear_attention"
SSM_KEYS = tuple(
    f"ssm.{key}"
    for key in ("conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count")
)
SHORT_CONVOLUTION = Size("shortconv.l_cache", "conv_L_cache", "shortconv.conv.weight", 1)


def _read_sizes(file: Reading) -> tuple[int, ...]:
    """The values of `SSM_KEYS`, in that order, checked against the tensors."""
    _, inner, state, heads, groups = sizes = tuple(map(file.keys.size, SSM_KEYS))
    if LINEAR in file.settings["layer_types"]:
        channels, taps = file.shape("ssm_conv1d.weight", 2)
        file.size("ssm.conv_kernel", taps)
        file.size("ssm.inner_size", file.shape("ssm_out.weight", 2)[1])
        file.size("ssm.time_step_rank", file.shape("ssm_dt.bias", 1)[0])
        stated = inner + 2 * groups * state
        file.check_product("ssm.inner_size, group_count and state_size", stated, channels)
    if inner % heads:
        raise file.keys.refusal("ssm.time_step_rank", f"it must divide the {inner} channels")
    if heads % groups:
        raise file.keys.refusal("ssm.group_count", f"it must divide the {heads} heads")
    return sizes


class DeltaNet:
    """Qwen3.5's gated delta rule, and which layers have it."""

    def read(self, file: Reading) -> None:
        interval = file.keys.size("full_attention_interval", 4)
        recurs = [(layer + 1) % interval != 0 for layer in file.layers]
        if "attention.recurrent_layers" in file.keys:
            recurs = file.by_layer("attention.recurrent_layers", bool)
        file.settings["layer_types"] = [LINEAR if each else FULL for each in recurs]
        taps, inner, state, heads, groups = _read_sizes(file)
        file.settings |= {
            "linear_conv_kernel_dim": taps,
            "linear_key_head_dim": state,
            "linear_value_head_dim": inner // heads,
            "linear_num_key_heads": groups,
            "linear_num_value_heads": heads,
        }

    def write(self, model: Writing) -> None:
        config = model.config
        heads, size = config.linear_num_value_heads, config.linear_value_head_dim
        if size != config.linear_key_head_dim:
            raise unwritable("linear_value_head_dim", size)
        sizes = (config.linear_conv_kernel_dim, heads * size, size, heads)
        model.keys |= zip(SSM_KEYS, (*sizes, config.linear_num_key_heads), strict=True)
        model.keys["attention.recurrent_layers"] = [kind == LINEAR for kind in config.layer_types]


class Mamba2:
    def read(self, file: Reading) -> None:
        taps, inner, state, heads, groups = _read_sizes(file)
        if inner % (width := file.settings["hidden_size"]):
            raise file.keys.refusal("ssm.inner_size", f"it must be a multiple of {width}")
        file.settings |= {
            "mamba_d_conv": taps,
            "mamba_expand": inner // width,
            "mamba_d_state": state,
            "mamba_n_heads": heads,
            "mamba_n_groups": groups,
        }

    def write(self, model: Writing) -> None:
        config = model.config
        if config.mamba_expand != 2:
            raise unwritable("mamba_expand", config.mamba_expand)
        sizes = (config.mamba_d_conv, 2 * config.hidden_size, config.mamba_d_state)
        sizes_and_counts = (*sizes, config.mamba_n_heads, config.mamba_n_groups)
        model.keys |= zip(SSM_KEYS, sizes_and_counts, strict=True)
