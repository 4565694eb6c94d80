"""Runs unmodified DeepSpeed on opdeck's accelerator and kernels.

opdeck implements DeepSpeed's op builders with the same function names, positional arguments, scales
and packing. `load().kernel.name` says which kernel runs. `CPUAdamBuilder`'s ZenFlow functions stay
DeepSpeed's, and are built on first use. Code that calls the functions directly may see these
differences from DeepSpeed's kernels:

- fp32, bf16 and fp16 inputs are accepted whatever the function's suffix.
- Groups may have any size, but they and the ranks must divide a tensor evenly.
- Values are divided by the scale, where DeepSpeed multiplies by its reciprocal, so a tie may round
  to the neighbouring code. `adam_update_scaled` likewise divides by `1 / grad_scale`.
- A group that contains a NaN or an infinity dequantizes to NaN.
- `ds_quantize_fp32` gives the same values as `ds_quantize_fp16`, where DeepSpeed's kernel rounds
  its results to integers.
- The `ds_quantize` family with 9 to 16 bits, and `adam_rollback`, run on plain torch operators.
- 8-bit floats range to 448 and 57,344, and not to 480 and 114,688.
- Sums of several tensors, as in `quantized_reduction`, are accumulated in fp32.
- In Lion, a momentum of exactly zero gives no update. `adagrad_update` does not change the
  gradients.
- `mlp_gemm` uses the exact GELU unless `pre_layer_norm` is set. DeepSpeed's kernel uses the tanh
  approximation, and its Python fallback the exact one.
- `softmax_context` continues from the last call with the same `layer_id` when it gets one token,
  unless the mask is one token wide. A window always holds `window_size` tokens, keys and values are
  not repeated for each query head, and `token_idx` is not supported.
- `bias_add`, `bias_gelu`, `bias_relu`, `rms_mlp_gemm` and `softmax` do not change their arguments.
  `bias_residual` returns the sum, where DeepSpeed's returns its input.
- `apply_rotary_pos_emb` takes `[batch, tokens, channels]`, obeys `rotate_half`, and returns new
  tensors.
- File errors raise `OSError`. `validate`, `single_submit` and `overlap_events` have no effect.
"""

from opdeck._utils.pickles import pin_module

from .installation import UnsupportedVersionError, install

__all__ = ["UnsupportedVersionError", "install"]

pin_module(__name__)
