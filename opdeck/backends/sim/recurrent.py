"""The fused LSTM and GRU cells, which torch expects of every device but the CPU."""

import torch
from torch import Tensor


def register(aten: torch.library.Library) -> None:
    for key in ("AutogradPrivateUse1", "PrivateUse1"):  # autograd sees the parts
        aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        aten.impl("_thnn_fused_gru_cell", _gru_cell, key)


def _lstm_cell(
    x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(x, x_bias) + _biased(h, h_bias)
    in_gate, forget_gate, candidate, out_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + in_gate.sigmoid() * candidate.tanh()
    return out_gate.sigmoid() * cell.tanh(), cell, x.new_empty(0)


def _gru_cell(
    x: Tensor, h: Tensor, state: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x_reset, x_update, x_new = _biased(x, x_bias).chunk(3, 1)
    h_reset, h_update, h_new = _biased(h, h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_update + h_update).sigmoid() * (state - new), x.new_empty(0)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
