"""The settings with which every Adam kernel is checked."""

from opdeck.ops._common.optimizers.samples import Sampler

from .reference import RULE

samples = Sampler(
    RULE,
    usual={"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-2, "weight_decay": 0.3}
    | {"decoupled": True, "bias_correction": True},
    unusual={"decoupled": False},
    exact={"beta1": 0.75, "beta2": 0.875, "decoupled": True},
    further={
        "no decay": {"weight_decay": 0.0, "eps": 1e-8},
        "no bias correction": {"bias_correction": False},
        "betas of zero": {"beta1": 0.0, "beta2": 0.0},
    },
)
