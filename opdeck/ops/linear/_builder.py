from opdeck.op_builder import OpBuilder

_FORMAT = "int in_features, int bits, int group_size"


class LinearBuilder(OpBuilder):
    """Products with int8 or int4 weights, packed as `_layout.py` describes.

    `quantized_linears` applies several weights to one input and joins the results along the last
    dimension; its `biases` are all there or all absent. `weight_rows` dequantizes chosen rows.
    """

    NAME = "linear"
    sources = ("kernel.cpp",)
    schemas = (
        "quantized_linear(Tensor x, Tensor weight, Tensor? bias, int out_features,"
        f" {_FORMAT}) -> Tensor",
        "quantized_linears(Tensor x, Tensor[] weights, Tensor[] biases, int[] out_features,"
        f" {_FORMAT}) -> Tensor",
        "weight_rows(Tensor weight, Tensor indices, ScalarType dtype, int out_features,"
        f" {_FORMAT}) -> Tensor",
    )
