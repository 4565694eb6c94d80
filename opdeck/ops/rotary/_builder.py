from opdeck.op_builder import OpBuilder


class RotaryBuilder(OpBuilder):
    NAME = "rotary"
    sources = ("kernel.cpp",)
    schemas = (
        "split_rotary(Tensor qkv, Tensor cos, Tensor sin, int heads, int kv_heads)"
        " -> (Tensor, Tensor, Tensor)",
    )
