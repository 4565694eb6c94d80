"""Tables step once, when a backward pass that asked for them has ended."""

import copy
import gc
import pickle
import threading
import weakref
from functools import partial

import pytest
import torch
from embeddings.training.mixed_training import check_a_run
from embeddings.training.test_trainable import new, request, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opdeck.nn import CachedEmbeddingBags, TrainableEmbeddingBags

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")
ROWS = torch.linspace(-1, 1, 12).view(4, 3)
FIRST, SECOND = ((torch.tensor(rows), torch.tensor([0, 2])) for rows in ([0, 1], [1, 2]))
assert_same = partial(assert_close, rtol=0, atol=0)


def one_table(rule="sgd", lr=0.5):
    return TrainableEmbeddingBags.from_float([ROWS], optimizer=rule, lr=lr)


def cached(tables):
    return CachedEmbeddingBags(tables, cache_rows=50)


def rows_of(module):
    return module.state_dict()["weights.0"]


each_module = pytest.mark.parametrize(
    "wrap", [lambda tables: tables, cached], ids=["whole", "cached"]
)


@pytest.mark.parametrize("seed", range(100))
def test_a_drawn_run_follows_torch(seed):
    check_a_run(seed)


@pytest.mark.parametrize("seed", range(20))
def test_a_drawn_run_through_the_cache_follows_torch(seed):
    check_a_run(seed, cached)


@each_module
@pytest.mark.parametrize("factor", [1.0, torch.inf])
def test_a_scaled_loss_is_refused_before_any_row_changes(wrap, factor):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    tables, scaler = wrap(one_table()), torch.amp.GradScaler("cpu")
    for scale in (
        scaler.scale,
        lambda loss: scaler.scale([loss])[0],
        lambda loss: next(scaler.scale(iter([loss]))),
        ShardedGradScaler("cpu").scale,
    ):
        with pytest.raises(RuntimeError, match=r"GradScaler.*optimizer=None"):
            scale(tables(*FIRST).sum() * factor).backward()
    assert_same(rows_of(tables), ROWS)

    scaler.scale(nn.Linear(3, 1)(tables(*FIRST).detach()).sum()).backward()  # reaches no table
    tables(*FIRST).sum().backward()
    assert_close(rows_of(tables), ROWS - torch.tensor([[0.5], [0.5], [0], [0]]))


def test_sparse_gradients_are_unscaled_and_an_overflow_skips_the_step():
    tables, scaler = one_table(None), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(tables.parameters(), 0.5)
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(tables(*FIRST).sum() * factor).backward()
        scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 2**15
    assert_close(rows_of(tables), ROWS - torch.tensor([[0.5], [0.5], [0], [0]]))


@each_module
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_two_checkpointed_towers_share_the_tables(wrap, is_reentrant):
    def run(call):
        tables, dense = wrap(one_table("adagrad")), torch.ones(3, requires_grad=True)
        towers = [lambda x, own=own: (tables(*own) @ x).sin().sum() for own in (FIRST, SECOND)]
        sum(call(tower, dense) for tower in towers).backward()
        return dense.grad, tables.state_dict()

    assert_close(run(partial(checkpoint, use_reentrant=is_reentrant)), run(lambda f, x: f(x)))


@each_module
def test_two_lookups_take_one_step(wrap):
    tables, table = wrap(one_table("adagrad")), nn.Parameter(ROWS.clone())
    (3 * tables(*FIRST) - tables(*SECOND)).sum().backward()
    (3 * table[:2] - table[1:3]).sum().backward()
    torch.optim.Adagrad([table], 0.5).step()
    assert_close(rows_of(tables), table)
    assert tables.state_dict()["steps"] == 1


@pytest.mark.parametrize(
    "make", [lambda t: t, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))]
)
def test_a_tied_use_joins_the_step(make):
    tables, table = make(one_table()), nn.Parameter(ROWS.clone())
    queries = [torch.ones(3, requires_grad=True) for _ in "ab"]
    ((queries[0] @ tables.weights[0].T).sin().sum() + tables(*FIRST).sum()).backward()
    ((queries[1] @ table.T).sin().sum() + table[:2].sum()).backward()
    assert_close(queries[0].grad, queries[1].grad)
    assert_close(tables.weights[0], table - 0.5 * table.grad)
    assert tables.weights[0].grad is None and tables.steps == 1


def test_a_graph_that_saved_the_old_rows_is_refused():
    tables = one_table()
    stale = (torch.ones(3, requires_grad=True) @ tables.weights[0].T).sum()
    tables(*FIRST).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@each_module
def test_a_pass_that_does_not_ask_for_the_tables_moves_no_row(wrap):
    tables, scales = wrap(one_table()).eval(), torch.ones(2, requires_grad=True)
    loss = tables(*FIRST, scales).sum()
    assert_close(torch.autograd.grad(loss, scales, retain_graph=True)[0], ROWS[:2].sum(1))
    loss.backward(inputs=[scales], retain_graph=True)
    assert_same(rows_of(tables), ROWS)
    loss.backward(inputs=list(tables.parameters()))
    assert_close(rows_of(tables)[:2], ROWS[:2] - 0.5)


def test_frozen_tables_stay():
    frozen = nn.EmbeddingBag.from_pretrained(ROWS, mode="sum")
    assert not TrainableEmbeddingBags.from_float([frozen], optimizer="sgd")(*FIRST).requires_grad
    tables = TrainableEmbeddingBags.from_float(
        [frozen, ROWS, ROWS], optimizer="adam", weight_decay=0.1
    )
    tables.weights[1].requires_grad_(False)
    tables(torch.tensor([0, 1, 2]), torch.arange(4)).sum().backward()
    assert [table.equal(ROWS) for table in tables.weights] == [True, True, False]


def test_one_table_is_unfrozen_in_a_frozen_module():
    tables = TrainableEmbeddingBags.from_float([ROWS] * 2, optimizer="sgd").requires_grad_(False)
    tables.weights[1].requires_grad_(True)
    tables(torch.tensor([0, 1]), torch.arange(3)).sum().backward()
    assert [table.equal(ROWS) for table in tables.weights] == [True, False]


def test_tables_made_in_inference_mode_serve_outside_it():
    with torch.inference_mode():
        tables = one_table()
    with torch.no_grad():
        assert_close(tables(*FIRST)[0], ROWS[:2].sum(0))


def test_freezing_reaches_through_the_cache():
    host = one_table().requires_grad_(False)
    model = nn.ModuleList([tables := cached(host)])
    for owner in (model, host):
        assert not tables(*FIRST).requires_grad
        owner.requires_grad_(True)
        tables(*FIRST).sum().backward()
        owner.requires_grad_(False)
    assert_close(rows_of(tables)[:2], ROWS[:2] - 1)


def test_a_hook_on_a_table_shapes_its_step():
    tables = one_table()
    tables.weights[0].register_hook(lambda grad: 2 * grad)
    tables(*FIRST).sum().backward()
    assert_close(tables.weights[0][:2], ROWS[:2] - 1)


def test_a_functional_call_leaves_the_tables():
    tables, other = one_table(), ROWS.clone().requires_grad_()
    torch.func.functional_call(tables, {"weights.0": other}, FIRST).sum().backward()
    assert other.grad.to_dense()[:, 0].tolist() == [1, 1, 0, 0]
    assert_same([tables.weights[0], other], [ROWS, ROWS])


def test_a_bad_rate_in_one_module_stops_the_step_of_all():
    for bad in range(2):
        modules = one_table(), one_table()
        modules[bad].optimizer.param_groups[0]["lr"] = -1
        with pytest.raises(ValueError, match="not negative"):
            sum(tables(*FIRST).sum() for tables in modules).backward()
        assert_same([rows_of(tables) for tables in modules], [ROWS, ROWS])


def test_nothing_outlives_its_use():
    gc.disable()
    try:
        tables, grad = one_table(), torch.ones(1, 3)
        tables(*FIRST).backward(grad)
        references = [weakref.ref(each) for each in (tables, tables.weights[0], grad)]
        del tables, grad
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_a_compiled_step_trains_alike():
    def step(modules):
        sum((tables(*FIRST) * tables(*SECOND)).sum() for tables in modules).backward()

    eager, compiled = ([one_table("adagrad"), cached(one_table("adagrad"))] for _ in "ab")
    step(eager)
    torch.compile(step, backend="eager")(compiled)
    assert_close(*([tables.state_dict() for tables in each] for each in (compiled, eager)))
    assert not rows_of(compiled[0]).equal(ROWS)


@each_module
def test_compiled_autograd_steps_aside_for_the_tables_alone(wrap):
    from torch._dynamo import compiled_autograd

    tables, x, graphs = wrap(one_table()), torch.ones(3, requires_grad=True), []
    torch.compiler.reset()
    with compiled_autograd._enable(lambda graph: graphs.append(graph) or graph):
        (tables(*FIRST) * x).sum().backward()
        assert not graphs
        x.sum().backward()
        assert len(graphs) == 1
        hidden = checkpoint(lambda x: tables(*FIRST) * x, x, use_reentrant=True)
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            hidden.sum().backward()
    assert_close(rows_of(tables), ROWS - torch.tensor([[0.5], [0.5], [0], [0]]))


def test_autograd_grad_gives_a_table_its_gradient():
    tables, table = one_table(), nn.Parameter(ROWS.clone())
    losses = tables(*FIRST).square().sum(), table[:2].sum(0).square().sum()
    found = [
        torch.autograd.grad(loss, own, create_graph=True)[0].to_dense()
        for loss, own in zip(losses, (tables.weights[0], table), strict=True)
    ]
    assert_close(*found)
    assert_same(rows_of(tables), ROWS)
    for grad in found:
        grad.square().sum().backward()
    assert_close(rows_of(tables), ROWS - 0.5 * table.grad)
    with pytest.raises(RuntimeError, match="allow_unused"):
        torch.autograd.grad(tables(*FIRST).sum(), [tables.weights[0], table])


def test_a_pass_steps_the_tables_that_it_names():
    tables = TrainableEmbeddingBags.from_float([ROWS] * 3, optimizer="sgd")
    inputs = [tables.weights[0], torch.autograd.graph.get_gradient_edge(tables.weights[2])]
    tables(torch.tensor([0, 1, 2]), torch.arange(4)).sum().backward(inputs=inputs)
    assert [table.equal(ROWS) for table in tables.weights] == [False, True, False]


def test_a_pass_that_names_a_table_does_not_speak_for_other_passes():
    tables, scales = one_table(), torch.ones(2, requires_grad=True)

    def other_passes():
        torch.autograd.grad(tables(*SECOND, scales).sum(), scales)
        torch.autograd.grad(tables(*SECOND).sum(), tables.weights[0])

    def meanwhile(grad):
        (thread := threading.Thread(target=other_passes)).start()
        thread.join()
        with torch.enable_grad():
            other_passes()

    (loss := tables(*FIRST).sum()).register_hook(meanwhile)
    loss.backward(inputs=[tables.weights[0]])
    assert_close(rows_of(tables), ROWS - torch.tensor([[0.5], [0.5], [0], [0]]))


def test_another_optimizer_passes_the_tables_by_even_with_a_gradient():
    tables = one_table()
    optimizer = torch.optim.Adagrad(tables.parameters(), weight_decay=0.5)
    tables.weights[0].grad = torch.zeros_like(ROWS)
    optimizer.step()
    assert_same(rows_of(tables), ROWS)
    assert tables.weights[0] not in optimizer.state


def test_a_table_that_is_replaced_trains_from_its_next_lookup():
    tables = one_table()
    loss, tables.weights[0] = tables(*FIRST).sum(), nn.Parameter(ROWS.clone())
    with pytest.raises(RuntimeError, match="was replaced"):
        loss.backward()
    (tables(*FIRST).sum() + tables.weights[0].sum()).backward()
    assert_close(rows_of(tables), ROWS - torch.tensor([[1], [1], [0.5], [0.5]]))


def test_a_lookup_adds_one_leaf_to_the_graph_for_any_number_of_tables():
    tables = TrainableEmbeddingBags([(2, 2)] * 30, optimizer="sgd")
    node = tables(torch.zeros(30, dtype=torch.int64), torch.arange(31)).grad_fn
    assert sum(edge is not None for edge, _ in node.next_functions) == 1


@pytest.mark.filterwarnings("error:Detected call of")
def test_a_scheduler_reaches_through_the_cache():
    host = one_table()
    schedule, tables = torch.optim.lr_scheduler.ExponentialLR(host.optimizer, 0.5), cached(host)
    for _ in range(2):
        tables(*FIRST).sum().backward()
        schedule.step()
    assert_close(rows_of(tables)[:2], ROWS[:2] - 0.75)
    (other := new("sgd")).optimizer.load_state_dict(tables.optimizer.state_dict())
    assert other.optimizer.param_groups[0]["lr"] == 0.125


def test_cached_tables_are_pickled_copied_and_gathered_whole():
    whole, tables = (train(each, range(3), batch=2) for each in (new("adam"), cached(new("adam"))))
    coming = tables.prefetch(*request(3, 2))
    copies = [pickle.loads(pickle.dumps(tables)), copy.deepcopy(tables), cached(new("adam"))]
    state = get_model_state_dict(nn.Sequential(tables))
    assert_close(state, nn.Sequential(whole).state_dict())
    set_model_state_dict(nn.Sequential(copies[-1]), state)
    tables(coming).sin().sum().backward()
    states = [train(each, [3], batch=2).state_dict() for each in (whole, *copies)]
    assert_close(states, [tables.state_dict()] * 4)


def test_steps_of_the_host_beside_its_cache_are_kept_or_refused():
    tables = cached(host := one_table())
    for module in (tables, host, tables):
        module(*FIRST).sum().backward()
        tables.flush()
    assert_close(rows_of(tables)[:2], ROWS[:2] - 1.5)
    tables(*FIRST).sum().backward(), host(*FIRST).sum().backward()
    with pytest.raises(RuntimeError, match="both stepped"):
        tables.flush()


def test_rows_stay_in_the_cache_until_they_have_stepped():
    tables = CachedEmbeddingBags(one_table(), cache_rows=3)
    early = torch.ones((), requires_grad=True) * 1
    early.register_hook(lambda grad: tables.prefetch(torch.tensor([2, 3]), torch.tensor([0, 2])))
    with pytest.raises(RuntimeError, match="needs 4 rows at once"):
        (early * tables(*FIRST)).sum().backward()
    assert_same(rows_of(tables), ROWS)
