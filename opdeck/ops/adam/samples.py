"""The settings with which every Adam kernel is checked."""

from opdeck.ops._common.optimizers.samples import Sampler

from .reference import RULE

samples = Sampler(
    RULE,
    usual={"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-2, "weight_decay": 0.3}
    | {"decoupled": True, "bias_correction": True},
    unusual={"lr": 0.4, "beta1": 0.5, "beta2": 0.75, "eps": 0.1, "weight_decay": 0.25}
    | {"decoupled": False, "bias_correction": False},
    exact={"beta1": 0.75, "beta2": 0.875},
    further={
        "no decay": {"weight_decay": 0.0, "eps": 1e-8},
        "coupled decay": {"decoupled": False},
        "betas of zero": {"beta1": 0.0, "beta2": 0.0},
    },
)
