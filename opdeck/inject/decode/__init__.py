"""Decoding on graphs, for any loop: the step, the way onto its graph, and choosing a token."""
