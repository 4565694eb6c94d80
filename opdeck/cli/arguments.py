"""Argument types that the commands share."""

import argparse
import math
import os
import re


def positive_int(text: str) -> int:
    if (value := int(text)) <= 0:
        raise argparse.ArgumentTypeError(f"{text} is not above zero")
    return value


def positive_float(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a finite number above zero")
    return value


def model_source(text: str) -> str:
    source = os.path.expanduser(text)
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+(/.+\.gguf)?)?", source)
    if not (is_name or os.path.exists(source)):
        raise FileNotFoundError(f"{source!r} is neither a folder nor a hub name, nor a GGUF file")
    return source
