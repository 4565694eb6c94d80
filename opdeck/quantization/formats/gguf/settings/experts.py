"""Mixtures of experts, and how tokens are routed to them."""

from dataclasses import dataclass

from opdeck.quantization.formats.gguf.keys import Keys

from .part import Number, Reading, Size, Writing

SOFTMAX, SIGMOID = 1, 2  # the values of `expert_gating_func`
_OWN_WIDTH, _DENSE_WIDTH = "expert_feed_forward_length", "feed_forward_length"
_STACK = "ffn_down_exps.weight"

ROUTED_SCALE = Number("expert_weights_scale", "routed_scaling_factor", 0.0, zero=1.0)


def has_experts(keys: Keys) -> bool:
    return keys.size("expert_count", 0, least=0) > 0


def shared_expert(setting: str) -> Size:
    return Size("expert_shared_feed_forward_length", setting, "ffn_down_shexp.weight", 1)


@dataclass(frozen=True, kw_only=True)
class Experts:
    """The routed experts. Each field is the name of a setting in the model's configuration."""

    count: str = "num_local_experts"
    used: str = "num_experts_per_tok"
    width: str = "intermediate_size"  # with this name, it is also the file's feed_forward_length

    def read(self, file: Reading) -> None:
        keys, (experts, _, width) = file.keys, file.shape(_STACK, 3)
        file.size("expert_count", experts)
        if (used := keys.size("expert_used_count")) > experts:
            raise keys.refusal("expert_used_count", f"there are {experts} experts")
        if keys.size(_OWN_WIDTH, 0, least=0):
            file.size(_OWN_WIDTH, width)
        if self.width == "intermediate_size":
            file.size(_DENSE_WIDTH, width)
        file.settings |= {self.count: experts, self.used: used, self.width: width}

    def write(self, model: Writing) -> None:
        experts, _, width = model.shape(_STACK)
        used = getattr(model.config, self.used)
        model.keys |= {"expert_count": experts, "expert_used_count": used, _OWN_WIDTH: width}
        model.keys.setdefault(_DENSE_WIDTH, width)


@dataclass(frozen=True)
class DenseLayers:
    """The dense layers that come before those with experts."""

    count: str | None = None  # the setting's name, if the architecture can have such layers

    def read(self, file: Reading) -> None:
        dense, key = 0, "leading_dense_block_count"
        if self.count:
            found = sum(f"blk.{layer}.ffn_down.weight" in file.shapes for layer in file.layers)
            if (dense := file.keys.size(key, 0, least=0)) != found:
                raise file.keys.refusal(key, f"its tensors have {found}")
            file.settings[self.count] = dense
        if dense:
            file.size(_DENSE_WIDTH, file.shape("ffn_down.weight", 2)[1])
        file.settings["intermediate_size"] = file.keys.size(_DENSE_WIDTH)

    def write(self, model: Writing) -> None:
        model.keys[_DENSE_WIDTH] = model.config.intermediate_size
        if self.count:
            model.keys["leading_dense_block_count"] = getattr(model.config, self.count)


@dataclass(frozen=True)
class Gating:
    function: int

    def read(self, file: Reading) -> None:
        file.keys.only("expert_gating_func", self.function, 0)

    def write(self, model: Writing) -> None:
        model.keys["expert_gating_func"] = self.function


@dataclass(frozen=True)
class DeepseekRouting(Gating):
    """Shared experts, and routed experts in groups. V2 gates with softmax, and V3 with sigmoid."""

    def read(self, file: Reading) -> None:
        super().read(file)
        keys, settings = file.keys, file.settings
        experts, width = settings["n_routed_experts"], settings["moe_intermediate_size"]
        shared = keys.size("expert_shared_count")
        columns = file.shape("ffn_down_shexp.weight", 2)[1]
        file.check_product(f"expert_shared_count and {_OWN_WIDTH}", shared * width, columns)
        groups = keys.size("expert_group_count", 0, least=0) or 1
        if experts % groups or experts < 2 * groups:
            raise keys.refusal("expert_group_count", f"{experts} experts make no such groups")
        used = keys.size("expert_group_used_count") if groups > 1 else 1
        if used > groups or used * experts // groups < settings["num_experts_per_tok"]:
            raise keys.refusal("expert_group_used_count", "that does not fit the experts in use")
        if self.function == SOFTMAX:
            keys.only("expert_weights_norm", False)
            settings["topk_method"] = "group_limited_greedy" if groups > 1 else "greedy"
        settings |= {"n_shared_experts": shared, "n_group": groups, "topk_group": used}
        settings["norm_topk_prob"] = keys.get("expert_weights_norm", bool, False)

    def write(self, model: Writing) -> None:
        super().write(model)
        config, is_version_3 = model.config, self.function == SIGMOID
        model.keys["expert_shared_count"] = config.n_shared_experts
        model.keys["expert_weights_norm"] = is_version_3 and bool(config.norm_topk_prob)
        if (is_version_3 or config.topk_method != "greedy") and config.topk_group < config.n_group:
            model.keys["expert_group_count"] = config.n_group
            model.keys["expert_group_used_count"] = config.topk_group


class GraniteFeedForward:
    """In Granite's hybrids, a dense MLP is a shared expert with no routed experts beside it."""

    _MIXTURE = (Experts(), shared_expert("shared_intermediate_size"))
    _DENSE = (Size(_DENSE_WIDTH, "shared_intermediate_size", "ffn_down.weight", 1),)

    def read(self, file: Reading) -> None:
        file.settings |= {"num_local_experts": 0, "num_experts_per_tok": 0}
        for part in self._MIXTURE if has_experts(file.keys) else self._DENSE:
            part.read(file)
        file.settings.setdefault("intermediate_size", file.settings["shared_intermediate_size"])

    def write(self, model: Writing) -> None:
        for part in self._MIXTURE if model.config.num_local_experts else self._DENSE:
            part.write(model)
