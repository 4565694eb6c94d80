"""Captures PyTorch code as a graph and replays it, as CUDA graphs do. It knows only torch.

A graph is the list of operators that a function ran, bound to fixed memory. Replaying it skips the
function's Python, which is most of the cost of a small decoding step. That raises three problems,
and each has its own part of this package.

**Capturing and replaying.** `capture.capture` records a function through the accelerator's graph
API. A GPU has graphs of its own (see `backends/_common/graph_capture.py`). On the CPU, `recording`
notes each operator as a `Step`, `passes` fuses the steps and plans their buffers, and `replay`
hands them to the native executor in `ops/replay`.

**Knowing that the skipped Python would still do the same.** `guards` records which functions ran,
and notices a change to anything that they could read. `position` covers the one input that changes
at every decoding step, the length of the KV cache.

**Keeping graphs between calls.** `cache.GraphCache` holds a model's idle graphs under one guard,
and remembers which captures have failed.

The callers are `inject/decode` and `inject/batching` for decoding steps, and `forward_pass` for
encoders. A prompt has new shapes at each call and so gets no graph: `blocks` compiles a layer to
fused Python for any shape instead.

Throughout, an *obstacle* is a sentence that says why no graph is possible, such as "it runs
demo.MLP.forward, which sets calls". The caller then falls back to the model's own code, and
`opdeck.inject.execution_path` shows the sentence.
"""
