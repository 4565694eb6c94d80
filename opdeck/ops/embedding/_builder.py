from opdeck.op_builder import OpBuilder

# The values of `pooling`.
SUM, MEAN, NONE = 0, 1, 2
# The entries of `status`.
BAD_INDICES, BAD_BAGS = 0, 1


class EmbeddingBuilder(OpBuilder):
    """`embedding_lookup` looks up F features in one call.

    - `weights` (uint8) holds every table, and `layout` (int64, a `_layout.Feature` a row) says
      where. `remapping` (int32) holds every table's map from index to row; -1 is a pruned row.
    - Bag `b` of feature `f` is `indices[offsets[f * B + b] : offsets[f * B + b + 1]]`.
    - Pooled, the result is `[B, width]`, with the features side by side. A mean divides by the
      bag's whole length. Unpooled, it is `[len(indices), width]`, and all tables have that width.
    - `max_width` is the widest table's, so that a launch needs no value from a tensor.

    An index is bad if it is outside its table or its remapping, or is remapped to neither a row
    nor -1. A bag is bad unless `0 <= start <= end <= len(indices)`; the first must also start at 0
    and the last end at `len(indices)`.

    With a `status` (int64, 2), the operator adds the two counts to it and need never wait for the
    device. A bad index then adds nothing, like a pruned one. A bad bag gives zeros and its indices
    are not counted; unpooled, it does so for the whole call. Without a `status`, the first bad bag,
    or else the first bad index, is an error (`_checks.raise_first_fault`).
    """

    NAME = "embedding"
    sources = ("kernel.cpp",)
    schemas = (
        "embedding_lookup(Tensor weights, Tensor layout, Tensor? remapping, Tensor indices,"
        " Tensor offsets, Tensor? per_sample_weights, Tensor(a!)? status, int pooling, int width,"
        " int max_width, ScalarType dtype) -> Tensor",
    )
