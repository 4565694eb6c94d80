"""The members of `Accelerator` that answer to `torch.cuda`'s, by subject."""
