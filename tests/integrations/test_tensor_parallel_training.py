"""`Trainer`, Accelerate and peft on tensor-parallel models, against the same on one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedDataParallelKwargs
from parallel import rank_checks
from parallel.comparing import (
    TIED_LLAMA,
    assert_same_everywhere,
    assert_same_parameters,
    common_folder,
    split,
    whole,
)
from parallel.moved_targets import moved
from parallel.tiny_models import VOCABULARY, build
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from torch.testing import assert_close
from torch.utils.data import DataLoader

from opdeck import inject_model, load_model
from opdeck._utils.patching import MovedTargetError
from opdeck.testing import run_on_ranks

checks = rank_checks.RankChecks(__name__)
ROWS = torch.randint(3, VOCABULARY, (24, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]
IDS = ROWS[:2]
GROUPED = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
GROUPED |= {"head_dim": 32, "num_key_value_heads": 2}
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def run_checks(labels):
    return rank_checks.run(checks, labels)


def with_lora(model, **settings):
    torch.manual_seed(1)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **settings}
    return get_peft_model(model, LoraConfig(**settings))


def made(kind, ranks, folder):
    torch.manual_seed(0)
    if kind == "quantized":
        return with_lora(load_model(folder / "quantized", tp_size=ranks), init_lora_weights=True)
    options = dict.fromkeys(("sequence_parallel", "loss_parallel"), kind == "options")
    model = inject_model(build(TIED_LLAMA), tp_size=ranks, **options)
    return with_lora(model) if kind == "lora" else model


def trainer_for(model, folder, replicas=1, **settings):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_steps": 1}
    steps = {
        "max_steps": 4,
        "gradient_accumulation_steps": 2,
        "save_steps": 2,
        "max_grad_norm": 0.5,
    }
    sizes = {"per_device_train_batch_size": 4 // replicas, "per_device_eval_batch_size": 2}
    settings = {**quiet, **steps, **sizes, "learning_rate": 3e-3, "adam_epsilon": 1e-4, **settings}
    arguments = transformers.TrainingArguments(str(folder), **settings)
    return transformers.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:7])


KINDS = ("float", "options", "lora", "quantized")


def train_every_kind(folder, ranks, resumed_from=None):
    world = dist.get_world_size() if dist.is_initialized() else 1
    found = {}
    for kind in KINDS:
        model = made(kind, ranks, folder)
        trainer = trainer_for(model, folder / f"{kind}-{world}", world // ranks)
        trainer.train(resumed_from and str(folder / f"{kind}-{resumed_from}" / "checkpoint-2"))
        logged = [(e["loss"], e["grad_norm"]) for e in trainer.state.log_history if "loss" in e]
        predicted = trainer.predict(DATA[:7])
        trained = {n: whole(p).detach() for n, p in model.named_parameters() if p.requires_grad}
        found[kind] = torch.tensor(logged), torch.tensor(predicted.predictions), trained
    return found


@pytest.fixture(scope="module")
def on_one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    inject_model(build(TIED_LLAMA, **GROUPED), quantize="int8").save_pretrained(
        folder / "quantized"
    )
    return folder, train_every_kind(folder, 1)


def assert_alike(found, expected):
    for kind in KINDS[:3]:
        assert_close({kind: found[kind]}, {kind: expected[kind]}, **CLOSE)
    # A sum in another order may round an input to another code.
    assert_close(found["quantized"][0], expected["quantized"][0], rtol=0.02, atol=0)
    ours, theirs = (
        torch.cat([p.flatten() for n, p in each["quantized"][2].items() if "lora_B" in n])
        for each in (found, expected)
    )
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_trainer_on_two_ranks_and_then_resumed_on_one(on_one_process):
    folder, expected = on_one_process
    assert_alike(run_on_ranks(train_every_kind, 2, folder, 2)[1], expected)
    assert_alike(train_every_kind(folder, 1, resumed_from=2), expected)


def test_trainer_resumed_on_two_replicas_of_two_ranks(on_one_process):
    folder, expected = on_one_process
    assert_alike(run_on_ranks(train_every_kind, 4, folder, 2, resumed_from=1)[3], expected)


def start_the_libraries_first(folder):
    """In new processes, where nothing is patched until `model_init` shards its model."""
    accelerator, prepare = Accelerator(cpu=True), Accelerator.prepare
    arguments = trainer_for(build(TIED_LLAMA), folder / "late").args

    def model_init():
        with torch.random.fork_rng():  # Trainer's own seed orders the batches
            return made("float", 2, folder)

    trainer = transformers.Trainer(args=arguments, train_dataset=DATA, model_init=model_init)
    assert Accelerator.prepare is not prepare
    trainer.train()
    stock = build(TIED_LLAMA).train()
    ours = split(stock)
    accelerate_loop(stock, folder / "loop", 1, None)
    accelerate_loop(ours, folder / "loop", 1, accelerator)
    assert_same_parameters(ours, stock, **CLOSE)
    return {name: whole(p).detach() for name, p in trainer.model.named_parameters()}


def test_a_trainer_and_an_accelerator_made_before_the_model(on_one_process):
    folder, expected = on_one_process
    trained = run_on_ranks(start_the_libraries_first, 2, folder)[1]
    assert_close(trained, expected["float"][2], **CLOSE)


@checks.on(2)
def a_moved_method_stops_only_its_own_feature():
    ours = split(stock := build(TIED_LLAMA))
    with common_folder() as folder:
        with moved(transformers.Trainer, "get_tp_size"):
            with pytest.raises(MovedTargetError, match="Trainer with a tensor-parallel model"):
                trainer_for(ours, folder)
            Accelerator(cpu=True).prepare(ours)
        with moved(Accelerator, "prepare_scheduler"):
            with pytest.raises(MovedTargetError, match=r"Accelerator\.prepare_scheduler"):
                Accelerator(cpu=True).prepare(ours)
            Accelerator(cpu=True).prepare(stock)
    assert_close(ours(IDS).logits, stock(IDS).logits, **CLOSE)


@checks.on(4)
def accelerate_hands_its_ddp_options_on():
    options = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    accelerator = Accelerator(cpu=True, kwargs_handlers=[options])
    assert accelerator.prepare(split(build(TIED_LLAMA), tp_size=2)).gradient_as_bucket_view


@checks.on(2)
def trainer_at_learning_rate_zero_changes_nothing():
    ours = split(build(TIED_LLAMA))
    expected = ours(IDS).logits
    with common_folder() as folder:
        options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
        trainer_for(ours, folder, learning_rate=0.0, **options).train()
    assert torch.equal(ours.eval()(IDS).logits, expected)


@checks.on(2)
def trainer_in_mixed_precision_with_checkpointing():
    stock = build(TIED_LLAMA)
    ours = split(stock)
    with common_folder() as folder:
        reset_accelerate()
        trainer = trainer_for(ours, folder, bf16=True, gradient_checkpointing=True)
        trainer.train()
        ours = trainer.accelerator.unwrap_model(ours, keep_fp32_wrapper=False)
        reset_accelerate()
    losses = [model.eval()(ROWS, labels=ROWS).loss for model in (ours, stock)]
    assert losses[0] < losses[1] - 0.1
    assert_same_everywhere(losses[0])


def reset_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()


def accelerate_loop(model, folder, replicas, accelerator):
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, replicas, 0.5)
    loader = DataLoader(ROWS, 4 // replicas)
    if accelerator:
        loader, model, optimizer, scheduler = accelerator.prepare(
            loader, model, optimizer, scheduler
        )
    seen = []
    for number, ids in enumerate(loader):
        model(ids, labels=ids).loss.backward()
        (accelerator or torch.nn.utils).clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        seen.append(accelerator.gather_for_metrics(ids) if accelerator else ids)
        if accelerator and number == 2:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
            for tensor in (*model.parameters(), *(s["exp_avg"] for s in optimizer.state.values())):
                tensor.detach().zero_()
            accelerator.load_state(folder)
    assert torch.equal(torch.cat(seen), ROWS)


@checks.on(2, 4)
def an_accelerate_loop():
    stock = build(TIED_LLAMA).train()
    ours, accelerator = split(stock, tp_size=2), Accelerator(cpu=True)
    with common_folder() as folder:
        accelerate_loop(stock, folder, 1, None)
        accelerate_loop(ours, folder, dist.get_world_size() // 2, accelerator)
    assert_same_parameters(ours, stock, **CLOSE)
    assert_close(accelerator.get_state_dict(ours), stock.state_dict(), **CLOSE)
    assert accelerator.gather_for_metrics(["a"]) == ["a"] * (dist.get_world_size() // 2)


@checks.on(2)
def a_shuffled_loader_needs_no_common_seed():
    ours, loader = Accelerator(cpu=True).prepare(split(build("gpt2")), DataLoader(ROWS, 4, True))
    torch.manual_seed(dist.get_rank())
    assert_same_everywhere(torch.cat([ours(ids).logits for ids in loader]))


ADAPTED = {
    "v_proj": (TIED_LLAMA, {"target_modules": ["v_proj"]}, {}),
    "all": (TIED_LLAMA, {}, {}),
    "one key head": ("llama, one key head, biases", {}, {}),
    "fused": ("gpt2", {"fan_in_fan_out": True}, {}),
    "gathered": ("phi3", {}, {}),
    "vocabulary": ("qwen3", {"target_modules": ["embed_tokens", "lm_head"]}, {}),
    "a trained head": ("qwen3", {"modules_to_save": ["lm_head", "q_norm"]}, {}),
    "split positions": (TIED_LLAMA, {}, {"sequence_parallel": True, "loss_parallel": True}),
}


def assert_same_adapters(ours, stock):
    for model in (ours, stock):
        model.zero_grad()
        model(IDS, labels=IDS).loss.backward()
    found, expected = (
        {n: whole(p.grad) for n, p in m.named_parameters() if p.requires_grad}
        for m in (ours, stock)
    )
    assert_close(found, expected, **CLOSE)


@checks.on(2, each=ADAPTED)
def lora_has_the_unsharded_gradient_and_merges(case):
    name, settings, options = case
    base = build(name)
    stock = with_lora(copy.deepcopy(base), **settings).train(bool(options))
    ours = with_lora(split(base, **options), **settings).train(bool(options))
    assert_same_adapters(ours, stock)
    if "modules_to_save" not in settings:
        assert_same_adapters(split(stock, **options), stock)
    with common_folder() as folder:
        ours.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
        dist.barrier()
        for other in (copy.deepcopy(base), split(base)):
            logits = PeftModel.from_pretrained(other, folder)(IDS).logits
            assert_close(logits, stock(IDS).logits, **CLOSE)
    merged = [model.merge_and_unload(safe_merge=name == "gpt2") for model in (ours, stock)]
    assert_same_parameters(*merged, **CLOSE)
    assert_close(*(model.eval()(IDS).logits for model in merged), **CLOSE)


@checks.on(2, each={"alone": {}, "split positions": {"sequence_parallel": True}})
def lora_with_dropout_and_no_common_seed(options):
    base = split(build(TIED_LLAMA, attention_dropout=0.2), **options)
    torch.manual_seed(dist.get_rank())
    config = LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
    ours = get_peft_model(base, config).train()
    ours(IDS, labels=IDS).loss.backward()
    replicas = [p for p in ours.parameters() if p.requires_grad and p.placements[0].is_replicate()]
    assert len(replicas) == 14
    assert_same_everywhere(
        torch.cat([t.to_local().flatten() for p in replicas for t in (p, p.grad)])
    )


@checks.on(2, each=["gpt2", TIED_LLAMA])
def lora_merges_into_quantized_shards(name):
    base = split(build(name).bfloat16(), quantize="int8")
    base = prepare_model_for_kbit_training(base)
    ours = with_lora(base, lora_alpha=2).eval()
    with ours.disable_adapter():
        before = ours(IDS).logits
    expected = ours(IDS).logits
    error = (ours.merge_and_unload()(IDS).logits - expected).norm()
    assert error < 0.2 * (before - expected).norm()


@checks.on(2, each=[None, "int8"])
def a_merged_adapter_can_be_disabled(mode):
    base = split(build(TIED_LLAMA), quantize=mode)
    without = base(IDS).logits
    ours = with_lora(base).eval()
    expected = ours(IDS).logits
    ours.merge_adapter()
    with ours.disable_adapter():
        assert_close(ours(IDS).logits, without, **CLOSE)
    assert_close(ours(IDS).logits, expected, **CLOSE)


@checks.on(2)
def adapters_through_transformers_own_methods():
    base, config = build(TIED_LLAMA), LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    ours = split(base)
    ours.add_adapter(config)
    with common_folder() as folder:
        ours.save_pretrained(folder)
        dist.barrier()
        assert_close(PeftModel.from_pretrained(base, folder)(IDS).logits, ours(IDS).logits, **CLOSE)


REFUSED = {
    "DoRA": ("use_dora", lambda: LoraConfig(target_modules=["q_proj"], use_dora=True)),
    "PiSSA": ("pissa", lambda: LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa")),
    "IA3": ("only LoRA", IA3Config),
}


@checks.on(2, each=REFUSED)
def other_adapters_are_refused(case):
    ours = split(build(TIED_LLAMA))
    expected, parameters = ours(IDS).logits, list(ours.parameters())
    with pytest.raises(ValueError, match=case[0]):
        get_peft_model(ours, case[1]())
    assert list(map(id, ours.parameters())) == list(map(id, parameters))
    assert all(p.requires_grad for p in parameters) and torch.equal(ours(IDS).logits, expected)


test_on_ranks = checks.as_test()
