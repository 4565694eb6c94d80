"""The settings with which every Adagrad kernel is checked."""

from opdeck.ops._common.optimizers.samples import Sampler

from .reference import RULE

samples = Sampler(
    RULE,
    usual={"lr": 0.1, "lr_decay": 0.0, "eps": 1e-2, "weight_decay": 0.0},
    unusual={"lr": 0.4, "lr_decay": 0.2, "eps": 0.1, "weight_decay": 0.25},
    exact={},
    further={"a slowly falling rate": {"lr_decay": 1e-4, "eps": 1e-10, "weight_decay": 0.3}},
)
