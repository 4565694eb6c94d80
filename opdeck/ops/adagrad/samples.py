"""The settings with which every Adagrad kernel is checked."""

from opdeck.ops._common.optimizers.samples import Sampler

from .reference import RULE

samples = Sampler(
    RULE,
    usual={"lr": 0.1, "lr_decay": 0.0, "eps": 1e-2, "weight_decay": 0.0},
    unusual={"lr_decay": 1e-4, "weight_decay": 0.3},
    exact={"weight_decay": 0.0},
    further={"a falling rate": {"lr_decay": 0.2, "eps": 1e-10}},
)
