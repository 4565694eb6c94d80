"""Batch invariance: replaces the CPU operators whose last bits depend on the rest of a batch.

With it, a token gets the same logits in a prompt, after a KV cache, in any batch, behind padding
and on any number of threads. The last bit matters. A quantized layer rounds its input to int8, so
that bit can change a code, and later layers magnify the difference. bfloat16's rounding does
likewise.

opdeck's kernels have one order of summation for any number of tokens. These operators of torch's do
not, so with gradients off a `TorchFunctionMode` replaces them:

- products with a float matrix or a stack of experts, as in routers, float layers and adapters
  (`products`);
- `sigmoid`, `softplus`, `silu`, `gelu`, half-precision `rsqrt`, and the complex products of some
  rotary embeddings (`gates`).

A mode slows every torch call. So a quantized decoder has it only in the modules that need it, but
there in every call (`forward`). Towers for images and sound keep torch's operators. So does a
pickle of an earlier release, until it goes through `inject_model` again. A float decoder has the
mode around `generate`, callbacks included, and around a batch's passes, but not in a plain
`model(ids)` (`float_models`).

Logits still differ by rounding in these cases:

- between any two shapes on other devices, under autocast, `torch.compile` or a user's
  `TorchFunctionMode`, and without the native kernels;
- between `generate` and a batch, for a float model on macOS or in a half precision for which the
  processor has matrix units (Intel's AMX, Arm's BF16);
- between a prompt, its chunks and its steps, for a model whose own code multiplies or convolves
  across tokens, such as BLOOM's attention or the linear attention of MiniMax and Kimi;
- between a chunk of one token and a longer one, for Mamba-2 with a `time_step_limit` (Zamba2),
  which transformers leaves out of a step;
- between a padded batch and its rows, for an encoder-decoder's float layers.
"""
