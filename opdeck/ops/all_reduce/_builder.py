from opdeck.op_builder import OpBuilder

_STEP = "Tensor(b!) segment, int rank, int step, int tag, float timeout"


class AllReduceBuilder(OpBuilder):
    """One step of a collective among processes that have all mapped `segment`.

    A rank posts `x` in its own row of the segment, waits for the others to post the same `step`
    and `tag`, and fills `out`. A step that timed out may be tried again.
    """

    NAME = "all_reduce"
    sources = ("kernel.cpp",)
    schemas = (
        f"shared_sum(Tensor(a!) out, Tensor x, {_STEP}) -> ()",
        f"shared_gather(Tensor(a!) out, Tensor x, {_STEP}) -> ()",
    )
