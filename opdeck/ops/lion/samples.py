"""The settings with which every Lion kernel is checked."""

from opdeck.ops._common.optimizers.samples import Sampler

from .reference import RULE

samples = Sampler(
    RULE,
    usual={"lr": 0.1, "beta1": 0.75, "beta2": 0.99, "weight_decay": 0.3},
    unusual={"lr": 0.4, "beta1": 0.5, "beta2": 0.75, "weight_decay": 0.125},
    exact={"beta2": 0.875},
    further={"betas of zero": {"beta1": 0.0, "beta2": 0.0}, "no decay": {"weight_decay": 0.0}},
)
