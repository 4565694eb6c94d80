"""Benchmarks `opdeck serve` and llama-server through their HTTP API, on loopback.

`race.py` compares their throughput and latency, and `soak.py` is a long load test of opdeck alone.
"""
