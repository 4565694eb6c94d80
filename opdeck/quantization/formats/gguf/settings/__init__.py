"""A GGUF file's keys as a configuration and back, in parts that an `Architecture` lists.

transformers' own reading drops rotary scaling and head sizes, which gives a wrong model in silence.
"""
