"""How the time to load a model grows with its number of layers."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from opdeck.bench.results import Case, Goal
from opdeck.integrations import transformers as files
from opdeck.integrations.transformers.running.console import quiet_transformers
from opdeck.testing.timing import race


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    transformers, times = quiet_transformers(), []
    for layers in (2, 20) if options.quick else (20, 200):
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=layers, **sizes)
        with tempfile.TemporaryDirectory() as folder:
            transformers.LlamaForCausalLM(config).save_pretrained(folder)
            files.save_model(
                files.load_model(folder, quantize="int8"), saved := Path(folder, "saved")
            )
            contenders = {
                "opdeck, saved": partial(files.load_model, saved),
                "opdeck, quantizing": partial(files.load_model, folder, quantize="int8"),
                "stock fp32": partial(transformers.LlamaForCausalLM.from_pretrained, folder),
            }
            times.append(race(contenders, options.seconds))
        yield Case(f"{layers} narrow layers", times[-1])
    for name in ("opdeck, saved", "opdeck, quantizing"):
        yield Goal(
            f"{name}: time for 10× the layers", times[1][name] / times[0][name], 12, at_most=True
        )
