"""Works out which layers to shard, and how."""
