"""Interim: the old names, until their users have left them."""

from torch import nn

from .layer_state import QuantizedLayerState, attach_state
from .layers import is_adopted
from .libraries import set_class as set_class
from .state_dict import state_keys as state_keys
from .state_dict import with_weights as with_weights


class _Adopted(type):
    def __instancecheck__(cls, module: object) -> bool:
        return isinstance(module, nn.Module) and is_adopted(module)


class QuantizedModule(nn.Module, metaclass=_Adopted):
    def __init__(self) -> None:
        super().__init__()
        attach_state(self, QuantizedLayerState())
