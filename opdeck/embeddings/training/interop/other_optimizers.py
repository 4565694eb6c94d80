"""Makes an optimizer over a model's parameters pass by the tables that step themselves.

torch has hooks for this, but none that sees a new optimizer, so `add_param_group` is wrapped.
"""

import functools
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from opdeck._utils.torch_internals import disable_dynamo
from opdeck.embeddings.training.optimizer import RowOptimizer
from opdeck.embeddings.training.table_watcher import stepping_among

_State = dict[str, Any]


def watch_optimizers() -> None:
    stock = Optimizer.add_param_group

    @disable_dynamo  # as torch's is
    @functools.wraps(stock)
    def add_param_group(self: Optimizer, param_group: dict[str, Any]) -> None:
        stock(self, param_group)
        if isinstance(self, RowOptimizer):
            return
        if tables := stepping_among(self.param_groups[-1]["params"]):
            self.register_step_pre_hook(functools.partial(_before_step, tables))
            self.register_state_dict_post_hook(functools.partial(_after_saving, tables))
            self.register_load_state_dict_pre_hook(functools.partial(_before_loading, tables))

    Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]


def _before_step(tables: set[Tensor], optimizer: Optimizer, *_: object) -> None:
    """DeepSpeed and `get_state_dict` fill a missing gradient with zeros, on which rows decay."""
    for table in tables:
        table.grad = None
        optimizer.state.pop(table, None)  # Adagrad makes it in advance


def _after_saving(tables: set[Tensor], optimizer: Optimizer, saved: _State) -> None:
    """`set_state_dict` wants an entry for every parameter that requires a gradient, or for none."""
    if not saved["state"]:
        return
    for group, listed in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, key in zip(group["params"], listed["params"], strict=True):
            if parameter in tables:
                saved["state"][key] = {}


def _before_loading(tables: set[Tensor], optimizer: Optimizer, saved: _State) -> _State:
    """Takes a state that does not list the tables.

    In release 47f9230 they required no gradient, so a filter on `requires_grad` left them out.
    """
    state, groups = dict(saved["state"]), list(saved["param_groups"])
    for number, (group, listed) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
        parameters, keys = group["params"], list(listed["params"])
        places = [place for place, parameter in enumerate(parameters) if parameter in tables]
        if places and len(keys) + len(places) == len(parameters):
            for place in places:
                keys.insert(place, object())  # a key that no state has
            groups[number] = {**listed, "params": keys}
            groups[number].pop("param_names", None)  # the optimizer keeps its own
        if len(keys) == len(parameters):
            for place in places:
                state.pop(keys[place], None)
    return {**saved, "state": state, "param_groups": groups}
