"""The vision transformer."""

from .family import Family

VIT = Family(package="vit", prefix="ViT", is_encoder=True)
