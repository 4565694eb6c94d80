import triton
import triton.language as tl


@triton.jit
def faulty(x, FAULT: tl.constexpr):
    if FAULT == "outside every tensor":
        tl.load(x + 8)
    elif FAULT == "unaligned":
        tl.load((x.to(tl.pointer_type(tl.int8)) + 1).to(x.dtype))
    elif FAULT == "races":
        tl.store(x + tl.program_id(0), tl.load(x))
    else:
        tl.multiple_of(x + 1, 16)
