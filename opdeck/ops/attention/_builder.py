from opdeck.op_builder import OpBuilder


class AttentionBuilder(OpBuilder):
    NAME = "attention"
    sources = ("kernel.cpp",)
    schemas = (
        "decode_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale)"
        " -> Tensor",
    )
