"""Checkpoints of a model and its optimizer, through `torch.distributed.checkpoint`."""
