"""Autotuning: times a kernel's configurations on the device, once for each class of shapes.

A trial runs on its own thread, on an example that is built from the class of shapes. So the choice
does not depend on which call came first, and the caller's arguments, modes and RNG are untouched. A
launch plan records the winner, so later calls never reach the tuner.
"""
