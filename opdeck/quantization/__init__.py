"""The quantized weight: its packings, the algorithms that make it and the files that hold it.

`QuantizedWeight` is one tensor subclass for every scheme, so that moving, copying, slicing, tying
and compiling go through torch's own paths. How its codes lie in memory is a property of the weight,
its packing. See `packings`.
"""
