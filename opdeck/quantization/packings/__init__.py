"""Packings: the ways in which a quantized matrix lies in a device's memory.

A device's backend chooses the packing, unless the weight has a compact scheme. Repacking moves
codes and scales, and rounds nothing. `opdeck.ops.linear.packings` has the byte layouts.

- `tiles`: 16 rows are interleaved with their scales, so that a dot-product instruction needs no
  horizontal sum. They hold symmetric int8, and int4 with bf16 or fp32 scales and offsets.
- A compact scheme: tiles with codes of 4, 5, 6 or 8 bits and smaller scales, which hold GGUF's
  types and opdeck's int4 at their own size. They run on the same kernels through separate
  operators, so that a vendor's kernel for plain tiles stays valid. See also `fallbacks`.
- `planes`: int16 words whose fields are blocks of 32 columns, so that one shift and mask gives a
  tensor core's operand. GPUs take them, unless a group is not a multiple of 32.
- `reordered`: tiles with permuted columns, for act-order GPTQ. The input is gathered first.
- `rows`: the quantizer's bytes beside their scales. They hold every scheme and need no bit cast,
  which a lazy device lacks. A product unpacks them in chunks.
- `prepared`: rows in the order that torch's packed int8 or int4 matmul takes on the device.
  Slicing, moving and pickling convert them back first.
"""
