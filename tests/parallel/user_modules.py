"""Attention modules as users write them, for which `HEADS` is the right policy or a wrong one."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from opdeck.parallel import Policy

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


class Masked(Attention):
    """Hidden states in the place of `keep` would fit the whole, and no share."""

    def forward(self, x, keep):
        return self.out(self.attend(x) * keep)


class OneKeyHead(nn.Module):
    """`kv` stays whole under `QUERIES`, and each rank finds a part of its gradient."""

    def __init__(self):
        super().__init__()
        self.q, self.kv, self.out = nn.Linear(32, 32), nn.Linear(32, 16), nn.Linear(32, 32)

    def forward(self, x):
        q, (k, v) = self.q(x).unflatten(-1, (-1, 8)).transpose(1, 2), self.kv(x).chunk(2, -1)
        heads = (q @ k[:, None].mT).softmax(-1) @ v[:, None]
        return self.out(heads.transpose(1, 2).flatten(-2))


QUERIES = Policy(columns="q", row="out", head_size=8)


class Biased(Attention):
    """Each layer hands the next a bias for its own heads."""

    def forward(self, x, state):
        if state.bias is None:
            state.bias = torch.ones(self.heads, 1, x.shape[1]).cumsum(-1)
        return self.out(self.attend(x, mask=state.bias))


class BiasedStack(nn.ModuleList):
    def forward(self, x, start):
        state = SimpleNamespace(bias=start)
        for layer in self:
            x = layer(x, state)
        return x


def context():
    return SimpleNamespace(
        scale=torch.rand(8, generator=torch.Generator().manual_seed(0)), calls=[]
    )
