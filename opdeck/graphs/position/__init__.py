"""Finds the conditions under which one graph serves every position of a sequence.

A graph needs fixed shapes, so it runs on a preallocated KV cache whose later *slots* are unused. A
model's code may go wrong on that in two ways, and `tracer.PositionTracer` runs one step to find
both:

- An operator may mix the unused slots into its result, as a sum over the keys would. `padded_dims`
  follows the padded dimensions from operator to operator, and any such use rules the graph out.
- Python may take a value from the position, as for a window, a rotary switch or a chunk's end. A
  graph builds that value in. So `sizes` and `conditions` turn each one into a `Condition`, which is
  checked before a replay writes anything.

In detail, when the model's code:

- takes the size of its keys or its mask, or in user code the cache's length, it gets the size that
  its own step would have. Each comparison, `range` or the like becomes a condition.
- reads a value that follows from the positions, the tokens or the cache's length, as in
  `if positions.max() > limit`, that is a condition on the CPU. Other devices get no graph, since
  they would have to synchronize.
- calls `torch.arange(past, past + n)` or takes `table[past : past + n]`, that runs on the CPU as
  tensor code for any `past`.
- sums, slices or joins its keys or its mask along the tokens, there is no graph. The exceptions are
  opdeck's attention and `mask.all()`, and off the CPU torch's attention, products and softmax.
- calls `tolist()`, draws random numbers or writes to its inputs, there is no graph.

A mask that hides nothing is taken to mean the same as no mask, as it is by transformers.
"""
