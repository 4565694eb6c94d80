"""SmolLM2 in two processes, one on Linux and one under Wine. Run as a script, it is one of them."""

import contextlib
import gc
import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import transformers

import opdeck
from opdeck.graphs.replay.program import Program
from opdeck.op_builder import all_ops
from opdeck.op_builder.selection.dispatch import kernels_in_use

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = ("int8", "int4")
QUESTION = "Why is the sky blue? Explain it to a café owner in Zürich."
WINE_PYTHON = Path(__file__).with_name("wine-python")


class Decoder:
    """One of the processes."""

    def __init__(self, python, folder, **variables):
        self.process = subprocess.Popen(
            [python, __file__, folder],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="ascii",
        )

    def generate(self, mode, count):
        print(mode, count, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"{self.process.args[0]} ended with status {self.process.wait()}"
        return json.loads(answer)


@contextlib.contextmanager
def on_both_systems(scratch):
    """Linux's decoder and Windows', on one instruction set, and with the model in `scratch`."""
    folder = Path(scratch, "modèle 1")
    transformers.AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    windows = Decoder(WINE_PYTHON, f"Z:{folder}", PYTHONPATH="")  # the wheel, and no checkout
    with windows.process:
        level = windows.generate(MODES[0], 1)["kernels"]["linear"]["level"]
        linux = Decoder(sys.executable, folder, OPDECK_CPU_ISA=level)
        with linux.process:
            yield linux, windows


def check_same_tokens(linux, windows, mode, count):
    expected, found = (decoder.generate(mode, count) for decoder in (linux, windows))
    assert (expected["system"], found["system"]) == ("linux", "win32")
    for answer in (expected, found):
        assert answer["path"] == "a graph for each step", answer["path"]
        assert {"attention", "linear", "replay"} <= answer["kernels"].keys(), answer["kernels"]
    # As many of the graph's steps run in native code on Windows as on Linux.
    assert found["steps"] == expected["steps"] and found["steps"]["kernel"], found["steps"]
    for op, kernel in found["kernels"].items():
        assert kernel["names"] == ["cpp"] and "prebuilt" in kernel["reason"], (op, kernel)
    assert len(found["tokens"]) == count and "light" in found["text"], found["text"]
    assert found["tokens"] == expected["tokens"], (found["text"], expected["text"])


def serve(folder):
    """Answers each line `MODE COUNT` with one of JSON."""
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    models = {mode: opdeck.load_model(folder, quantize=mode) for mode in MODES}
    for line in sys.stdin:
        mode, count = line.split()
        limits = {"min_new_tokens": int(count), "max_new_tokens": int(count)}
        start = time.perf_counter()
        sequence = models[mode].generate(**prompt, **limits, do_sample=False)[0]
        seconds = time.perf_counter() - start
        tokens = sequence[prompt["input_ids"].shape[1] :].tolist()
        kernels = {
            op: {"names": [*set(k.operators.values())], "level": k.variant, "reason": k.reason}
            for op, k in kernels_in_use(all_ops().values()).items()
        }
        gc.collect()
        graphs = [each for each in gc.get_objects() if type(each) is Program]
        answer = {
            "system": sys.platform,
            "tokens": tokens,
            "text": tokenizer.decode(tokens),
            "seconds": seconds,
            "path": str(opdeck.inject.execution_path(models[mode])),
            "kernels": kernels,
            "steps": Counter(way for graph in graphs for way in graph.ways),
        }
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
