"""Trains a small DLRM on synthetic clicks, resumes it from a checkpoint, and serves it in int4."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from opdeck.nn import TrainableEmbeddingBags

TABLES, ROWS, WIDTH, BAG = 4, 1000, 16, 2
TASTES = torch.randn(TABLES, ROWS, generator=torch.Generator().manual_seed(0))


class Dlrm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables: nn.Module = TrainableEmbeddingBags.from_float(
            torch.randn(TABLES, ROWS, WIDTH) / 20, optimizer="rowwise_adagrad", lr=0.05
        )
        self.bottom = nn.Sequential(nn.Linear(3, WIDTH), nn.ReLU())
        inputs = WIDTH + (TABLES + 1) ** 2
        self.top = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        dense = self.bottom(dense)
        vectors = torch.cat([dense, self.tables(indices, offsets)], 1).unflatten(1, (-1, WIDTH))
        return self.top(torch.cat([dense, (vectors @ vectors.mT).flatten(1)], 1))[:, 0]


def clicks(seed: int, batch: int = 256) -> tuple[tuple[Tensor, ...], Tensor]:
    torch.manual_seed(seed)
    dense, indices = torch.randn(batch, 3), torch.randint(ROWS, (TABLES, batch * BAG))
    liking = TASTES.gather(1, indices).view(TABLES, batch, BAG).sum((0, 2)) + dense[:, 0]
    offsets = torch.arange(0, indices.numel() + 1, BAG)
    return (dense, indices.flatten(), offsets), liking.sigmoid().bernoulli()


def train(steps: range, checkpoint: Path) -> Dlrm:
    model = Dlrm()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    if checkpoint.exists():
        for part, state in zip((model, optimizer), torch.load(checkpoint), strict=True):
            part.load_state_dict(state)
    for step in steps:
        inputs, labels = clicks(step)
        # This updates the tables too.
        nn.functional.binary_cross_entropy_with_logits(model(*inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save((model.state_dict(), optimizer.state_dict()), checkpoint)
    return model


@torch.no_grad()
def auc(model: Dlrm) -> float:
    inputs, labels = clicks(10**6, 20_000)
    ranked = labels[model(*inputs).argsort()].double()
    return float((1 - ranked).cumsum(0) @ ranked / (ranked.sum() * (1 - ranked).sum()))


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        print(f"AUC after 200 steps: {auc(train(range(200), Path(folder, 'dlrm.pt'))):.4f}")
        model = train(range(200, 600), Path(folder, "dlrm.pt"))
    print(f"AUC resumed, after 600: {auc(model):.4f}")
    model.tables = model.tables.quantize(bits=4)
    print(f"AUC served in int4: {auc(model):.4f}")
