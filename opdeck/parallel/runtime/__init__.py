"""Makes a model's parameters DTensors between calls, and plain shards during them.

DTensors tell optimizers, FSDP2 and `torch.distributed.checkpoint` how a model is sharded. Only
`Shard` and `Replicate` are used, since those tools would not understand a custom placement.
Computing on DTensors would cost a dispatch for each operator, and rule out shared-memory
collectives, fusion and graphs.
"""
