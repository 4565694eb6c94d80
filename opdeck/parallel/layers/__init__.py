"""The parallel layers. Each is a pair of hooks around a plain module that holds a shard."""
