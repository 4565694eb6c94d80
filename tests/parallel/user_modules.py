"""Attention modules as users write them, for which `HEADS` is the right policy or a wrong one."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from opdeck.inject import Policy

HEADS = Policy(columns="qkv", fused={"qkv": (1, 1, 1)}, row="out", head_size=8, sizes="heads")


class Attention(nn.Module):
    def __init__(self, heads=4, dropout=0.0):
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.qkv, self.out = nn.Linear(8 * heads, 24 * heads), nn.Linear(8 * heads, 8 * heads)

    def attend(self, x, change=lambda q: q, mask=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(change(q), k, v, mask)
        return self.dropout(heads.transpose(1, 2).flatten(-2))

    def forward(self, x):
        return self.out(self.attend(x))


class Scaled(Attention):
    def __init__(self):
        super().__init__()
        self.temperature, self.norm = nn.Parameter(torch.tensor(0.7)), nn.LayerNorm(8)

    def forward(self, x):
        return self.out(self.attend(x, lambda q: self.norm(q) * self.temperature))


class Rotary(Attention):
    def forward(self, x, cos, sin, *, mask):
        return self.out(self.attend(x, lambda q: q * cos + q.flip(-1) * sin, mask))


class NeedsContext(Attention):
    def forward(self, x, context):
        context.calls.append(None)
        assert len(context.calls) == 1
        return self.out(self.attend(x, lambda q: q * context.scale))


def context():
    return SimpleNamespace(
        scale=torch.rand(8, generator=torch.Generator().manual_seed(0)), calls=[]
    )
