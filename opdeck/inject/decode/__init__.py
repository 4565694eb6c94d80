"""Runs decoding steps as graphs, for any generation loop. It knows no model library.

A step is captured from the model's own code, so a model family needs no second implementation. A
loop asks `stepping.Stepper` for each token's logits, and a call goes through these stages:

1. The prompt is an ordinary forward pass (the prefill).
2. The first two steps run eagerly. One is traced for the guard, and the other must change nothing
   that is guarded (`capturing.examine_step`).
3. A `decoder.Decoder` moves the tokens into a preallocated KV cache, whose length is a tensor, and
   the step is captured on that (`capturing.capture_step`).
4. Each later step is a replay. A full cache is replaced by a larger one, which takes another
   capture.
5. The decoder then waits in the model's graph cache, so that the next call can start at stage 4.

A library takes part by implementing `eager_steps.EagerSteps`, `decoder.DecodeRequest` and
`decoder.Decoder`, as `integrations/transformers/generation` does.
"""
