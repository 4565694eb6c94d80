"""The parallel layers.

Each is a pair of hooks around a plain module that holds a shard. The module keeps its class, so it
can still be quantized, fused or given an adapter.
"""
