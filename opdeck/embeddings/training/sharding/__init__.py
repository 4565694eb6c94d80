"""Trainable tables that are sharded over a process group, by table or by row."""
