"""The quantized weight: its packings, the algorithms that make it and the files that hold it."""
