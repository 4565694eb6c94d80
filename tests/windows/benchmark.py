"""Decoding under Wine beside decoding on Linux, in turns. `make bench-windows` runs it."""

import statistics
import sys
import tempfile
import time

from decoders import MODES, check_same_tokens, on_both_systems

from opdeck._utils.text import format_table

TARGET = 0.85
TOKENS = 128
ROUNDS = 9
PAUSE_SECONDS = 0.5  # the other process's threads spin for a while after its last call


def tokens_a_second(decoder, mode):
    """Without the prompt, which the first token stands for."""
    time.sleep(PAUSE_SECONDS)
    first, whole = (decoder.generate(mode, count)["seconds"] for count in (1, TOKENS))
    return (TOKENS - 1) / (whole - first)


def main():
    rows, is_met = [], True
    with tempfile.TemporaryDirectory() as scratch, on_both_systems(scratch) as decoders:
        for mode in MODES:
            check_same_tokens(*decoders, mode, TOKENS)
            rounds = [[tokens_a_second(each, mode) for each in decoders] for _ in range(ROUNDS)]
            speeds = [f"{statistics.median(each):.1f}" for each in zip(*rounds, strict=True)]
            ratios = [wine / linux for linux, wine in rounds]
            ratio, spread = statistics.median(ratios), f"{min(ratios):.0%} to {max(ratios):.0%}"
            verdict = f"{TARGET:.0%}, {'met' if ratio >= TARGET else 'MISSED'}"
            rows.append([mode, *speeds, f"{ratio:.0%}", spread, verdict])
            is_met &= ratio >= TARGET
    print(format_table(["", "Linux, tokens/s", "Wine", "ratio", "range", "target"], rows))
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
