from opdeck.op_builder import OpBuilder


class ActivationBuilder(OpBuilder):
    NAME = "activation"
    sources = ("kernel.cpp",)
    schemas = ("gated_silu(Tensor x) -> Tensor",)
