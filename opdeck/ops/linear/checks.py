"""The checks of arguments that the operators on every packing share."""

from torch import Tensor

from opdeck.op_builder.checks import Output, check_indices, check_rows, require

from .layout import Layout

FORMAT = "int in_features, int bits, int group_size"
LAYOUT = f"int out_features, {FORMAT}"


def check_layout(layout: Layout) -> None:
    rows, width, bits, size = layout
    require(bits in (4, 8), "bits must be 4 or 8, not ", bits)
    fits = 0 < size <= width < 2**40
    require(fits, "group_size must be from 1 to in_features (", width, "), not ", size)
    require(rows > 0, "out_features must be positive, not ", rows)


def check_counts(weights: list[Tensor], biases: list[Tensor], sizes: list[int]) -> None:
    counted = 0 < len(weights) == len(sizes) and len(biases) in (0, len(sizes))
    require(
        counted, "each of one or more weights needs its out_features, and a bias if any has one"
    )


def product_of(x: Tensor, out_features: int, in_features: int, *, name: str = "x") -> Output:
    check_rows(x, name)
    fits = x.shape[-1] == in_features
    require(fits, name, " must end in ", in_features, " features, not ", x.shape)
    return Output((*x.shape[:-1], out_features), x.dtype)


def routed_product_of(x: Tensor, choices: Tensor, out_features: int, in_features: int) -> Output:
    product_of(x, out_features, in_features)
    check_indices(choices, "choices")
    ranks = (x.dim(), choices.dim()) == (3, 2)
    fits = ranks and len(x) == len(choices) and x.shape[1] in (1, choices.shape[1])
    wanted = "x must have one row for each token or for each of its choices, not "
    require(fits, wanted, x.shape, " for ", choices.shape)
    return Output((*choices.shape, out_features), x.dtype)
