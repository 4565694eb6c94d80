"""Error-compensated rounding (GPTQ: Frantar et al., 2022).

Columns are rounded one after another. After each, the remaining columns are adjusted to cancel its
error in the layer's output.
"""

import torch
from torch import Tensor

from opdeck.ops.linear.packings.layout import Codes

from .levels import LevelSet

# Few samples show spurious correlations, so the diagonal is raised by this fraction.
_DAMPING = 0.4
_PANEL = 64


def compensated(
    rows: Tensor, grid: Codes, group_size: int, levels: LevelSet, plan: tuple[Tensor, Tensor]
) -> Codes:
    """Choose new codes for the scales and offsets of `grid`. `plan` is from `plan_compensation`."""
    order, carry = plan
    scale = grid.scale.float().T.contiguous()
    offset = torch.zeros_like(scale) if grid.offset is None else grid.offset.float().T.contiguous()
    inverse = scale.reciprocal().nan_to_num_(0, 0, 0)
    columns, groups = rows.T[order].contiguous(), (order // group_size).tolist()
    codes = torch.empty_like(columns)
    for start in range(0, len(columns), _PANEL):
        end = min(start + _PANEL, len(columns))
        for at in range(start, end):  # each column is overwritten with its rounding error
            group, error = groups[at], columns[at]
            error -= offset[group]
            code = levels.nearest(torch.mul(error, inverse[group], out=codes[at]))
            error.addcmul_(code, scale[group], value=-1)
            columns[at + 1 : end].addr_(carry[at, at + 1 : end], error, alpha=-1)
        columns[end:].addmm_(carry[start:end, end:].T, columns[start:end], alpha=-1)
    return grid._replace(values=codes[order.argsort()].T.contiguous().to(grid.values.dtype))


def plan_compensation(moments: Tensor) -> tuple[Tensor, Tensor]:
    """From `x.T @ x`, the order of the columns and how each one's error spreads to later ones."""
    energy = moments.diagonal()
    order = energy.argsort(descending=True, stable=True)
    # Factor the correlations, since some inputs are thousands of times the others.
    size = (energy * (1 + _DAMPING) + _DAMPING * energy.median()).sqrt()[order]
    size = size.where(size > 0, 1.0)
    correlations = moments[order[:, None], order].div_(size).div_(size[:, None]).fill_diagonal_(1)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(correlations))
    factor = torch.linalg.cholesky(inverse, upper=True).div_(size)
    return order, factor / factor.diagonal()[:, None]
