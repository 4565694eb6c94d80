"""Opens the images of a prompt."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opdeck._utils.imports import require
from opdeck.accelerator.errors import describe

if TYPE_CHECKING:
    from PIL.Image import Image


def open_image(path: Path) -> Image:
    """As a viewer shows it: upright, in 8 bits, and on white where it is transparent."""
    images = require("PIL.Image", "vision")
    try:
        with images.open(path) as stored:
            image = require("PIL.ImageOps", "vision").exif_transpose(stored)
    except (OSError, images.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {describe(error)}") from error
    if image.mode.startswith("I;16"):  # a conversion would clip nearly all of it to white
        image = image.convert("I").point(lambda value: value / 256)
    white = images.new("RGBA", image.size, "white")
    return images.alpha_composite(white, image.convert("RGBA")).convert("RGB")
