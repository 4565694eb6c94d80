"""Puts our ops in the place of the functions that a hybrid model's mixers call.

Those are convolutions, scans and delta rules. Any file here may list `SUBSTITUTES` for some.
"""
