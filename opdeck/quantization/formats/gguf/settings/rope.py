"""Converts between a GGUF file's RoPE keys and transformers' `rope_parameters`.

It follows llama.cpp's rules. Linear, YaRN and LongRoPE scaling are supported, and so are tensors of
factors for each frequency, as Llama 3 has.
"""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from opdeck.quantization.formats.gguf.keys import Keys

from .attention import FULL, SLIDING, head_size
from .part import Reading, Writing, unwritable

Parameters = dict[str, Any]

# The tensors that are settings. Each divides the frequencies.
FREQUENCIES = "rope_freqs.weight"
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"
_TYPE, _FACTOR = "rope.scaling.type", "rope.scaling.factor"
_MAGNITUDE, _ORIGINAL = "rope.scaling.attn_factor", "rope.scaling.original_context_length"
_LOG_MULTIPLIER, _TRUNCATE = "rope.scaling.yarn_log_multiplier", "rope.scaling.yarn_truncate"
# For most architectures, llama.cpp runs YaRN with these values, whatever the file says.
_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
_FIXED_IN_YARN = {"attn_factor": 1.0, **_BETAS, "ext_factor": 1.0, "log_multiplier": 0.0}


@dataclass(frozen=True, kw_only=True)
class Rope:
    has_tensors: bool = False  # factors for each frequency may come as tensors
    is_partial: bool = False  # only some of a head's columns may rotate

    def read(self, file: Reading) -> None:
        keys, size = file.keys, file.settings["head_dim"]
        if not self.is_partial:
            keys.only("rope.dimension_count", size)
        rotated = keys.size("rope.dimension_count", size)
        if rotated > size or rotated % 2:
            raise keys.refusal("rope.dimension_count", f"it must be even, and at most {size}")
        keys.only("rope.dimension_count_swa", rotated)
        tensors = {}
        for name in (FREQUENCIES, _SHORT, _LONG):
            if self.has_tensors and name in file.shapes:
                tensors[name] = divisors = file.take_tensor(name, rotated // 2)
                if not (divisors.isfinite() & (divisors > 0)).all():
                    raise ValueError(f"its tensor {name} is not all positive")
        rope = file.settings["rope_parameters"] = self.parameters(keys, tensors, rotated)
        if self.is_partial:
            share = rotated / size  # transformers multiplies it back, and rounds down
            is_short = int(share * size) < rotated
            rope["partial_rotary_factor"] = math.nextafter(share, 1) if is_short else share

    def parameters(self, keys: Keys, tensors: dict[str, Tensor], rotated: int) -> Parameters:
        theta, magnitude = keys.number("rope.freq_base", 10000.0), keys.number(_MAGNITUDE, 1.0)
        kind, factor = read_scaling(keys)
        divisors, short, long = map(tensors.get, (FREQUENCIES, _SHORT, _LONG))
        if kind == "yarn":
            if tensors:
                raise keys.refusal(_TYPE, "transformers has no YaRN for this model")
            return _yarn(keys, theta, factor, magnitude)
        if short is not None and long is not None and divisors is None:
            return _longrope(theta, short * factor, long * factor, magnitude, original_length(keys))
        if short is not None or long is not None or kind == "longrope":
            raise ValueError(f"LongRoPE needs {_SHORT} and {_LONG}, and no other factors")
        if magnitude == 1 and divisors is None:
            if factor == 1:
                return {"rope_type": "default", "rope_theta": theta}
            return {"rope_type": "linear", "rope_theta": theta, "factor": factor}
        if divisors is None:
            divisors = torch.ones(rotated // 2)
        elif magnitude == factor == 1 and (named := _llama3(divisors, theta)):
            return named
        return _with_divisors(keys, theta, divisors * factor, magnitude)

    def write(self, model: Writing) -> None:
        rope = model.config.rope_parameters
        self.write_parameters(model, rope.get(FULL, rope))

    def write_parameters(self, model: Writing, rope: Parameters) -> None:
        rotated, kind = head_size(model.config), rope["rope_type"]
        if self.is_partial:
            rotated = int(rotated * rope.get("partial_rotary_factor", 1))
        model.keys |= {"rope.dimension_count": rotated, "rope.freq_base": float(rope["rope_theta"])}
        if kind == "linear":
            model.keys |= {_TYPE: kind, _FACTOR: float(rope["factor"])}
        elif kind == "yarn":
            _write_yarn(model, rope)
        elif kind == "longrope":
            _write_longrope(model, rope)
        elif kind == "llama3":
            model.tensors[FREQUENCIES] = _llama3_divisors(rope, rotated // 2).float()
        elif kind != "default":
            raise unwritable("rope_type", kind)
        if model.tensors and not self.has_tensors:
            raise unwritable("rope_type", kind)


@dataclass(frozen=True, kw_only=True)
class Phi3Rope(Rope):
    """transformers' Phi-3 supports only LongRoPE scaling, so other kinds are expressed as that."""

    has_tensors: bool = True
    is_partial: bool = True

    def read(self, file: Reading) -> None:
        super().read(file)
        name = "original_max_position_embeddings"
        file.settings[name] = file.settings["rope_parameters"].get(name, original_length(file.keys))

    def parameters(self, keys: Keys, tensors: dict[str, Tensor], rotated: int) -> Parameters:
        rope = super().parameters(keys, tensors, rotated)
        if rope["rope_type"] == "yarn":
            raise keys.refusal(_TYPE, "transformers has no YaRN for this model")
        if rope["rope_type"] in ("default", "longrope"):
            return rope
        divisors = tensors.get(FREQUENCIES, torch.full((rotated // 2,), rope["factor"]))
        return _with_divisors(keys, rope["rope_theta"], divisors, 1.0)


@dataclass(frozen=True, kw_only=True)
class MistralRope(Rope):
    """llama.cpp reads more of YaRN's keys here, and may scale the queries of later positions."""

    has_tensors: bool = True

    def parameters(self, keys: Keys, tensors: dict[str, Tensor], rotated: int) -> Parameters:
        betas = {name: keys.number(f"rope.scaling.yarn_{name}", x) for name, x in _BETAS.items()}
        multiplier = keys.number(_LOG_MULTIPLIER, 0.0, may_be_zero=True)
        rope = super().parameters(keys, tensors, rotated)
        if rope["rope_type"] == "yarn":
            magnitude = keys.number(_MAGNITUDE, 1.0) * _yarn_magnitude(rope["factor"])
            rope |= betas
            rope["attention_factor"] = magnitude / _yarn_magnitude(rope["factor"], multiplier)
        if temperature := keys.number("attention.temperature_scale", 0.0, may_be_zero=True):
            original = original_length(keys)
            if rope.setdefault("original_max_position_embeddings", original) != original:
                raise keys.refusal("attention.temperature_scale", "its rotary scaling forbids it")
            rope["llama_4_scaling_beta"] = temperature
        return rope

    def write_parameters(self, model: Writing, rope: Parameters) -> None:
        super().write_parameters(model, rope | _BETAS)
        if rope["rope_type"] == "yarn":
            for name, default in _BETAS.items():
                model.keys[f"rope.scaling.yarn_{name}"] = float(rope.get(name) or default)
        if temperature := rope.get("llama_4_scaling_beta"):
            model.keys["attention.temperature_scale"] = float(temperature)
            model.keys[_ORIGINAL] = rope["original_max_position_embeddings"]


class DeepseekRope(Rope):
    """DeepSeek's YaRN scales the whole attention score, and not only the rotated part."""

    def parameters(self, keys: Keys, tensors: dict[str, Tensor], rotated: int) -> Parameters:
        keys.only(_MAGNITUDE, 1.0)
        multiplier = 10 * keys.number(_LOG_MULTIPLIER, 0.0, may_be_zero=True)
        rope = super().parameters(keys, tensors, rotated)
        if rope["rope_type"] == "default":
            return rope
        if rope["rope_type"] != "yarn":
            raise keys.refusal(_FACTOR, "this architecture is scaled by YaRN only")
        if not multiplier:
            raise keys.refusal(_LOG_MULTIPLIER, "YaRN needs one in this architecture")
        return rope | {"mscale": multiplier, "mscale_all_dim": multiplier}

    def write_parameters(self, model: Writing, rope: Parameters) -> None:
        super().write_parameters(model, rope)
        if rope["rope_type"] != "default":
            is_yarn = rope["rope_type"] == "yarn" and rope.get("mscale_all_dim")
            if not is_yarn or _yarn_attention_factor(rope) != 1:
                raise unwritable("rope_parameters", rope)
            model.keys.pop(_MAGNITUDE, None)
            model.keys[_LOG_MULTIPLIER] = rope["mscale_all_dim"] / 10


class GptOssRope(Rope):
    """gpt-oss was trained with YaRN's bounds unrounded. llama.cpp always rounds them."""

    def parameters(self, keys: Keys, tensors: dict[str, Tensor], rotated: int) -> Parameters:
        truncates = keys.get(_TRUNCATE, bool, True)
        rope = super().parameters(keys, tensors, rotated)
        return rope | {"truncate": truncates} if rope["rope_type"] == "yarn" else rope

    def write_parameters(self, model: Writing, rope: Parameters) -> None:
        super().write_parameters(model, rope | {"truncate": True})
        if rope["rope_type"] == "yarn" and not rope.get("truncate", True):
            model.keys[_TRUNCATE] = False


class SameLocalRope:
    """Sliding-window layers use the same RoPE as the other layers."""

    def read(self, file: Reading) -> None:
        file.keys.only("rope.freq_base_swa", file.keys.number("rope.freq_base", 10000.0))

    def write(self, model: Writing) -> None:
        pass


class OwnLocalRope:
    """Sliding-window layers have a base of their own, and their positions are never scaled."""

    def read(self, file: Reading) -> None:
        keys, settings = file.keys, file.settings
        theta = keys.number("rope.freq_base_swa", 10000.0)
        local: Parameters = {"rope_type": "default", "rope_theta": theta}
        if (magnitude := keys.number(_MAGNITUDE, 1.0)) != 1:
            local = _with_divisors(keys, theta, torch.ones(settings["head_dim"] // 2), magnitude)
        settings["rope_parameters"] = {FULL: settings["rope_parameters"], SLIDING: local}

    def write(self, model: Writing) -> None:
        local = model.config.rope_parameters[SLIDING]
        divisors = {*local.get("short_factor", ()), *local.get("long_factor", ())}
        is_unscaled = local["rope_type"] == "default" or divisors == {1}
        magnitude = cast(float, model.keys.get(_MAGNITUDE, 1.0))
        if not is_unscaled or not math.isclose(local.get("attention_factor", 1), magnitude):
            raise unwritable("rope_parameters", model.config.rope_parameters)
        model.keys["rope.freq_base_swa"] = float(local["rope_theta"])


class Sections:
    """Interleaved M-RoPE: frequencies alternate among three position axes, all equal for text."""

    _KEY = "rope.dimension_sections"

    def read(self, file: Reading) -> None:
        sections = file.keys.array(self._KEY, int)
        rotated = file.keys.size("rope.dimension_count", file.settings["head_dim"])
        if not self._cover(sections, rotated):
            raise file.keys.refusal(self._KEY, "some frequencies would not follow the text")
        file.settings["rope_parameters"] |= {
            "mrope_section": sections[:3],
            "mrope_interleaved": True,
        }

    def write(self, model: Writing) -> None:
        rope = model.config.rope_parameters
        rotated = int(head_size(model.config) * rope.get("partial_rotary_factor", 1))
        sections = [*rope.get("mrope_section", ())[:3], 0]
        if not self._cover(sections, rotated):
            sections = [*(len(range(axis, rotated // 2, 3)) for axis in range(3)), 0]
        model.keys[self._KEY] = sections

    @staticmethod
    def _cover(sections: list[int], rotated: int) -> bool:
        """Whether the three axes cover every frequency. llama.cpp does not rotate any other."""
        if len(sections) != 4 or min(sections) < 0 or not sum(sections):
            return False
        return all(i // 3 < sections[i % 3] for i in range(min(rotated // 2, sum(sections))))


@dataclass(frozen=True)
class UnrotatedLayers:
    """One layer in `period` has no RoPE. llama.cpp supports no other pattern."""

    period: int

    def read(self, file: Reading) -> None:
        key, rotates = "attention.rope_pattern", self._pattern(len(file.layers))
        if key in file.keys and file.by_layer(key, bool) != rotates:
            raise file.keys.refusal(key, f"llama.cpp rotates all but one layer in {self.period}")
        file.settings["no_rope_layers"] = list(map(int, rotates))

    def write(self, model: Writing) -> None:
        layers = model.config.num_hidden_layers
        if model.config.no_rope_layers[:layers] != self._pattern(layers):
            raise unwritable("no_rope_layers", model.config.no_rope_layers)

    def _pattern(self, layers: int) -> list[bool]:
        return [(layer + 1) % self.period != 0 for layer in range(layers)]


@dataclass(frozen=True)
class RopeSwitch:
    """Granite's files use `rope.scaling.finetuned` to say whether the model has RoPE at all."""

    is_optional: bool  # in transformers' model

    _KEY = "rope.scaling.finetuned"

    def read(self, file: Reading) -> None:
        if self.is_optional:
            rotates = file.keys.get(self._KEY, bool, True)
            file.settings["position_embedding_type"] = "rope" if rotates else "nope"
        else:
            file.keys.only(self._KEY, True)

    def write(self, model: Writing) -> None:
        if self.is_optional:
            model.keys[self._KEY] = model.config.position_embedding_type == "rope"


def original_length(keys: Keys) -> int:
    return keys.size(_ORIGINAL, 0, least=0) or keys.size("context_length")


def read_scaling(keys: Keys) -> tuple[str, float]:
    """The type and factor of the scaling. The default type is linear, and a zero factor means 1."""
    kind = keys.get(_TYPE, str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.refusal(_TYPE, "opdeck knows none, linear, yarn and longrope")
    earlier = keys.number("rope.scale_linear", 0.0, may_be_zero=True)
    factor = keys.number(_FACTOR, earlier, may_be_zero=True)
    keys.skip("rope.scaling.finetuned", _ORIGINAL)
    for name, value in {**_FIXED_IN_YARN, "truncate": True}.items():
        if (key := f"rope.scaling.yarn_{name}") in keys.unread:
            keys.skip_as_llama_cpp(key, value)
    return kind, factor if factor and kind != "none" else 1.0


def _yarn(keys: Keys, theta: float, factor: float, magnitude: float) -> Parameters:
    parameters: Parameters = {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": factor,
        "original_max_position_embeddings": original_length(keys),
    }
    if magnitude != 1:  # llama.cpp multiplies by it, where transformers' replaces YaRN's own
        parameters["attention_factor"] = magnitude * _yarn_magnitude(factor)
    return parameters


def _yarn_magnitude(factor: float, multiplier: float = 1.0) -> float:
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def _yarn_attention_factor(rope: Parameters) -> float:
    """YaRN's attention factor, as transformers derives it."""
    factor, own, overall = rope["factor"], rope.get("mscale"), rope.get("mscale_all_dim")
    if stated := rope.get("attention_factor"):
        return stated
    if own and overall:
        return _yarn_magnitude(factor, own) / _yarn_magnitude(factor, overall)
    return _yarn_magnitude(factor)


def _write_yarn(model: Writing, rope: Parameters) -> None:
    for name, fixed in _BETAS.items():
        if (rope.get(name) or fixed) != fixed:
            raise unwritable(name, rope[name])
    original = rope["original_max_position_embeddings"]
    factor = float(rope.get("factor") or model.config.max_position_embeddings / original)
    model.keys |= {_TYPE: "yarn", _FACTOR: factor, _ORIGINAL: original}
    magnitude = _yarn_attention_factor(rope | {"factor": factor}) / _yarn_magnitude(factor)
    if magnitude != 1:
        model.keys[_MAGNITUDE] = magnitude
    if not rope.get("truncate", True):
        raise unwritable("truncate", rope["truncate"])


def _write_longrope(model: Writing, rope: Parameters) -> None:
    short, long = rope["short_factor"], rope["long_factor"]
    original = rope["original_max_position_embeddings"]
    factor = max(rope.get("factor") or model.config.max_position_embeddings / original, 1)
    derived = math.sqrt(1 + math.log(factor) / math.log(original))
    model.keys[_MAGNITUDE] = float(rope.get("attention_factor") or derived)
    if len({*short, *long}) == 1:
        model.keys |= {_TYPE: "linear", _FACTOR: float(short[0])}
    else:
        model.keys |= {_TYPE: "longrope", _ORIGINAL: original}
        for name, factors in {_SHORT: short, _LONG: long}.items():
            model.tensors[name] = torch.tensor(factors, dtype=torch.float32, device="cpu")


def _longrope(
    theta: float, short: Tensor, long: Tensor, magnitude: float, switch_after: int
) -> Parameters:
    return {
        "rope_type": "longrope",
        "rope_theta": theta,
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "original_max_position_embeddings": switch_after,
        "attention_factor": magnitude,
        "factor": 1.0,  # it only serves to derive an attention_factor
    }


def _with_divisors(keys: Keys, theta: float, divisors: Tensor, magnitude: float) -> Parameters:
    """Expresses arbitrary frequencies as LongRoPE with equal short and long factors."""
    return _longrope(theta, divisors, divisors, magnitude, keys.size("context_length"))


def _llama3(divisors: Tensor, theta: float) -> Parameters | None:
    """Llama 3's parameters, if the divisors follow its rule. All its releases have these bounds."""
    rope = {
        "rope_type": "llama3",
        "rope_theta": theta,
        "factor": float(divisors.max()),
        "original_max_position_embeddings": 8192,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    expected = _llama3_divisors(rope, len(divisors))
    return rope if torch.allclose(expected, divisors.double(), rtol=1e-4) else None


def _llama3_divisors(rope: Parameters, count: int) -> Tensor:
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    exponents = torch.arange(count, dtype=torch.float64, device="cpu") / count
    turns = rope["original_max_position_embeddings"] * rope["rope_theta"] ** -exponents / math.tau
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return 1 / ((1 - kept) / rope["factor"] + kept)
