"""The settings with which every Lion kernel is checked."""

from opdeck.ops._optimizers.sampling import Sampler

from . import OPERATORS

samples = Sampler(
    OPERATORS.rule,
    usual={"lr": 0.1, "beta1": 0.75, "beta2": 0.99, "weight_decay": 0.3},
    unusual={},
    exact={"beta2": 0.875},
    further={"betas of zero": {"beta1": 0.0, "beta2": 0.0}, "no decay": {"weight_decay": 0.0}},
)
