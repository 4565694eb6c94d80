"""Draws a training run that mixes autograd's features, and holds the tables to torch's modules."""

import copy
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opdeck.nn import TrainableEmbeddingBags
from opdeck.parallel import clip_grad_norm_

ROWS, WIDTH, FEATURES = (9, 6, 4), 4, (1, 0, 1, 2)
RULES = (None, "sgd", "adagrad", "rowwise_adagrad", "adam")
RATE, EPS = 0.05, 1e-3


class Bags(nn.Module):
    """torch's own modules, called as the tables are."""

    def __init__(self, pooling):
        super().__init__()
        kind = partial(nn.EmbeddingBag, mode=pooling) if pooling else nn.Embedding
        self.bags = nn.ModuleList(kind(rows, WIDTH, sparse=True) for rows in ROWS)
        self.weights, self.pooling = [bag.weight for bag in self.bags], pooling

    def forward(self, indices, offsets, scales=None):
        batch, results = (len(offsets) - 1) // len(FEATURES), []
        for feature, table in enumerate(FEATURES):
            edges = offsets[feature * batch : (feature + 1) * batch + 1]
            own = slice(edges[0], edges[-1])
            rest = (edges[:-1] - edges[0], scales if scales is None else scales[own])
            results.append(self.bags[table](indices[own], *rest if self.pooling else ()))
        return torch.cat(results, 1 if self.pooling else 0)


class RowwiseAdagrad(torch.optim.Optimizer):
    """torch has none."""

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for table in group["params"]:
            if table.grad is not None:
                grad, state = table.grad.to_dense(), self.state[table]
                state["sum"] = state.get("sum", 0) + grad.square().mean(1, keepdim=True)
                table -= group["lr"] * grad / (state["sum"].sqrt() + EPS)


class LazyAdam(torch.optim.Adam):
    """torch's Adam on the rows that have a gradient, with one count of steps for all tables."""

    count = 0

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        tables = [table for table in group["params"] if table.grad is not None]
        kept = []
        for table in tables:
            is_idle = torch.full((len(table),), table.grad.is_sparse)
            if table.grad.is_sparse:
                is_idle[table.grad.coalesce().indices()[0]] = False
            table.grad, state = table.grad.to_dense(), self.state[table]
            state["step"] = torch.tensor(float(self.count))
            moments = [
                state.setdefault(key, torch.zeros_like(table)) for key in ("exp_avg", "exp_avg_sq")
            ]
            kept += [(array, is_idle, array[is_idle]) for array in (table, *moments)]
        self.count += bool(tables)
        super().step()
        for array, is_idle, values in kept:
            array[is_idle] = values


def torch_optimizer(rule, tables):
    if rule == "rowwise_adagrad":
        return RowwiseAdagrad(tables, {"lr": RATE})
    kind = {"adagrad": torch.optim.Adagrad, "adam": LazyAdam}.get(rule)
    return kind(tables, RATE, eps=EPS) if kind else torch.optim.SGD(tables, RATE)


def draw_request(draw):
    lengths = torch.randint(4, (len(FEATURES), draw.randint(1, 3)))
    parts = zip(FEATURES, lengths.sum(1).tolist(), strict=True)
    indices = torch.cat([torch.randint(ROWS[table], (count,)) for table, count in parts])
    dtype = draw.choice([torch.int32, torch.int64])
    return indices.to(dtype), F.pad(lengths.flatten().cumsum(0), (1, 0)).to(dtype)


def draw_towers(draw, pooling, *, may_tie, may_reenter):
    """For each: its request, whether that is weighted, its tied use, and its checkpoints."""
    ties = [None, None, "dense", "sparse", "alone"] if may_tie else [None]
    reentries = [(), (), (False,), *([(True,), (True, True), (False, True)] * may_reenter)]
    return [
        (
            draw_request(draw),
            pooling == "sum" and draw.random() < 0.4,
            (draw.choice(ties), draw.randrange(len(ROWS))),
            draw.choice(reentries),
        )
        for _ in range(draw.randint(1, 3))
    ]


def tower(tables, request, is_weighted, tie, query):
    (kind, table), loss = tie, query.square().sum()
    if kind != "alone":
        scales = query[torch.arange(len(request[0])) % WIDTH] if is_weighted else None
        loss = loss + (tables(*request, scales).reshape(-1, WIDTH) @ query).sin().sum()
    if kind == "sparse":
        rows = F.embedding(torch.tensor([1, 3, 1]), tables.weights[table], sparse=True)
        return loss + (rows @ query).cos().sum()
    return loss + (query @ tables.weights[table].T).cos().sum() if kind else loss


class Failure(Exception):
    pass


def fail(grad):
    raise Failure


class Side:
    """Tables, a dense parameter beside them, and what trains the two."""

    def __init__(self, tables, query, optimizer, schedule):
        self.tables, self.query = tables, nn.Parameter(query.clone())
        self.optimizer, self.schedule = optimizer, schedule

    def backward(self, towers, kind, scaler):
        """Returns the gradients that were asked for, or else the dense parameter's."""
        query, loss = self.query * 1, 0
        if kind == "failure":
            query.register_hook(fail)  # by then every lookup has had its gradient
        for *arguments, reentries in towers:
            function = partial(tower, self.tables, *arguments)
            for is_reentrant in reentries:
                function = partial(checkpoint, function, use_reentrant=is_reentrant)
            loss = loss + function(query)
        weights = getattr(self.tables, "weights", None) or [self.tables.updates]
        trained = [table for table in weights if table.requires_grad]
        if kind == "grad":
            return torch.autograd.grad(loss, [self.query, *trained], allow_unused=True)
        inputs = {"dense": [], "first": trained[:1], "all": trained}.get(kind)
        with pytest.raises(Failure) if kind == "failure" else nullcontext():
            scaler.scale(loss).backward(inputs=None if inputs is None else [self.query, *inputs])
        return [self.query.grad]


def dense(grads):
    return [grad if grad is None else grad.to_dense() for grad in grads]


def check_a_run(seed, wrap=None):
    """`wrap` makes cached or sharded tables. Ranks draw alike, so their mean is one's gradient."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rule, pooling = draw.choice(RULES[bool(wrap) :]), draw.choice(["sum", "sum", "mean", None])
    bags, query = Bags(pooling), torch.randn(WIDTH) / 2
    for table in draw.sample(bags.weights, draw.choice([0, 0, 1, 2])):
        table.requires_grad_(False)
    whole = TrainableEmbeddingBags.from_float(
        bags.bags, optimizer=rule, lr=RATE, eps=EPS, pooling=pooling, feature_table_map=FEATURES
    )
    optimizers = (
        whole.optimizer or torch_optimizer(None, whole.weights),
        torch_optimizer(rule, bags.weights),
    )
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    modules = wrap(whole) if wrap else whole, bags
    ours, theirs = sides = [
        Side(tables, query, optimizer, schedule)
        for tables, optimizer, schedule in zip(modules, optimizers, schedules, strict=True)
    ]
    for _ in range(5):
        kinds = ["full"] * 4 + ["grad", "dense", "all", "failure"] + ["first"] * (not wrap)
        kind = draw.choice(kinds)
        options = {"may_tie": not wrap, "may_reenter": kind in ("full", "failure")}
        is_scaled = kind == "full" and draw.random() < 0.3
        scalers = [torch.amp.GradScaler("cpu", enabled=is_scaled) for _ in sides]
        if is_scaled and rule:
            check_refusal(ours, draw, pooling, scalers[0])
            continue
        for _ in range(1 if rule else draw.randint(1, 2)):  # sparse gradients accumulate
            towers = draw_towers(draw, pooling, **options)
            found, expected = (
                dense(side.backward(towers, kind, scaler))
                for side, scaler in zip(sides, scalers, strict=True)
            )
            count = 1 if wrap else None
            unit = scalers[0].get_scale()
            assert_close(found[:count], expected[:count], rtol=1e-4, atol=1e-4 * unit)
        if kind != "failure" and any(table.grad is not None for table in bags.weights):
            step(ours, theirs, scalers, clips=not rule and draw.random() < 0.5)
        for side in sides:
            side.query.grad = None
        for optimizer in optimizers[bool(rule) :]:  # tables that step themselves need no zeroing
            optimizer.zero_grad()
        assert_close(weights_of(ours.tables), bags.weights, rtol=1e-4, atol=1e-4)


def step(ours, theirs, scalers, *, clips):
    is_sparse = ours.tables.optimizer is None
    if clips:
        for side, scaler in zip((ours, theirs), scalers, strict=True):
            scaler.unscale_(side.optimizer)
        for table in theirs.tables.weights:
            table.grad = dense([table.grad])[0]
        expected = nn.utils.clip_grad_norm_(theirs.tables.weights, 0.5)
        assert_close(clip_grad_norm_(ours.tables.weights, 0.5), expected, rtol=1e-4, atol=1e-5)
    for side, scaler in zip((ours, theirs), scalers, strict=True):
        scaler.step(side.optimizer) if is_sparse else side.optimizer.step()
        side.schedule.step()


def check_refusal(ours, draw, pooling, scaler):
    before = copy.deepcopy(weights_of(ours.tables))
    towers = draw_towers(draw, pooling, may_tie=False, may_reenter=True)
    with pytest.raises(RuntimeError, match="GradScaler"):
        ours.backward(towers, "full", scaler)
    assert_close(weights_of(ours.tables), before, rtol=0, atol=0)
    ours.query.grad = None


def whole_state(module):
    state = module.state_dict()
    return {key: getattr(value, "full_tensor", value.clone)() for key, value in state.items()}


def weights_of(module):
    state = whole_state(module)
    return [state[f"weights.{number}"] for number in range(len(ROWS))]
