from opdeck.op_builder import OpBuilder

_OWN_GRID = "Tensor? seed, int bits, int group_size, bool symmetric"


class QuantizerBuilder(OpBuilder):
    """A value is `code * step + offset`, with one fp32 step and offset for each group.

    `seed` is two int64 values, and asks for stochastic rounding. `group_range` and `encode` are
    the halves of `quantize`, for callers with another rule for the step.
    """

    NAME = "quantizer"
    sources = ("kernel.cpp",)
    schemas = (
        f"quantize(Tensor x, {_OWN_GRID}) -> (Tensor, Tensor, Tensor)",
        f"fake_quantize(Tensor x, {_OWN_GRID}) -> Tensor",
        f"fake_quantize_(Tensor(a!) x, {_OWN_GRID}) -> ()",
        "dequantize(Tensor codes, Tensor step, Tensor? offset, int bits, int group_size,"
        " int width, bool signed, ScalarType dtype) -> Tensor",
        "group_range(Tensor x, int group_size) -> (Tensor, Tensor)",
        "encode(Tensor x, Tensor step, Tensor? offset, Tensor? seed, int bits, int group_size,"
        " int low, int high) -> Tensor",
    )
