"""Float tables with a fused optimizer, which updates their rows at the end of a backward pass.

A lookup's autograd function (`lookup.py`) only records its gradient. When the outermost backward
pass has ended, `backward_pass.py` steps every row once; a pass that raises drops its gradients. A
lookup has a single edge in autograd's graph, to the empty parameter `updates`, because an edge to
each table would cost about 3 µs per table and step.

`sharding/` and `caching/` wrap the module of `trainable.py`. `interop/` has the patches that make
torch's own tools work with such tables.
"""
