"""Decoder layers that differ only in these attributes compute alike."""

extension = ("layer_idx",)
