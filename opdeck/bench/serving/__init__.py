"""Loads `opdeck serve` and llama-server through their HTTP API, on loopback."""
