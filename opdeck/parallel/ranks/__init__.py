"""The ranks of one model: their mesh and group, and the lock and random streams that it owns."""
