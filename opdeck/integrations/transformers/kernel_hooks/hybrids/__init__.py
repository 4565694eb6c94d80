"""Replaces the convolutions, scans and delta rules that the mixers of hybrid models call.

Any module here may list `SUBSTITUTES`. The model's own function still runs:

- if it disagrees with its substitute in a trial, or if it or the mixer's `forward` is patched;
- for packed sequences, float64, tensor subclasses, and any option that the op lacks;
- on a device that has no opdeck kernel, or for which the user has installed another;
- with gradients on, and under autocast, `torch.compile`, `torch.func` or a `TorchFunctionMode`.
"""
