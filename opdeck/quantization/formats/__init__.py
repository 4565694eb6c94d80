"""Converts between quantized weights and the tensors of files, with one module for each format.

A format only turns the tensors of one weight into a `QuantizedWeight`, or back. It knows nothing of
transformers, whose renamings and conversions then treat that weight as any other tensor. Codes are
repacked and never rounded again. A setting that could change the result is either applied or
rejected by name.

To add a safetensors format such as GPTQ, add a module here that satisfies `format.Format`. A format
with a file of its own, such as GGUF, also needs a `ModelFile` in
`integrations/transformers/sources/`.
"""
