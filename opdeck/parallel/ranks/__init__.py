"""The ranks of one replica: their device mesh, process group, call lock and random streams."""
