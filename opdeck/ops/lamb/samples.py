"""The settings with which every LAMB kernel is checked."""

from opdeck.ops._common.optimizers.samples import Sampler

from .reference import RULE

samples = Sampler(
    RULE,
    usual={"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-2, "inner_eps": 0.0}
    | {"weight_decay": 0.3, "min_ratio": 0.0, "max_ratio": 1e9, "bias_correction": True},
    # A tiny parameter meets the lower bound, and a large one the upper.
    unusual={"lr": 0.4, "beta1": 0.5, "beta2": 0.75, "eps": 0.0, "inner_eps": 1e-2}
    | {"weight_decay": 0.125, "min_ratio": 0.25, "max_ratio": 2.0, "bias_correction": False},
    exact={"beta1": 0.75, "beta2": 0.875},
    further={
        "a low bound": {"max_ratio": 0.1},
        "a high bound": {"min_ratio": 50.0},
    },
)
