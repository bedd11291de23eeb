"""Converts the text of each command-line argument to its value, or rejects it."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

import torch

from ..benchmark.architectures import PRESETS

DTYPES = {
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "half"),
    torch.float32: ("float32", "fp32", "float"),
    torch.float64: ("float64", "fp64", "double"),
}
NVIDIA_TARGETS = tuple(f"sm_{n}" for n in (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121))
_COUNT = "[1-9][0-9]{0,17}"  # fits int64


class StoreOnce(argparse.Action):
    """Rejects a second value for an option, where argparse would discard the first."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: Any = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            raise argparse.ArgumentError(self, "takes one value, but was given more than once")
        setattr(namespace, self.dest, value)


def _make_error(expected: str, text: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")


def parse_shape(text: str) -> tuple[int, int]:
    """Return `(n_rows, n_cols)`. All sizes but the last are multiplied into `n_rows`."""
    if not re.fullmatch(f"{_COUNT}(([xX]{_COUNT})+|(,{_COUNT})+)", text):
        raise _make_error("ROWSxCOLUMNS, such as 8192x768, with spaces between shapes", text)
    *row_sizes, n_cols = map(int, re.split("[xX,]", text))
    # "8,192,768" is either 8 x 192 x 768, or 8192 x 768 with a thousands separator.
    if len(row_sizes) > 1 and re.search(r"\b\d{1,3},\d{3}\b", text):
        raise _make_error("x between sizes, since a comma may be a thousands separator", text)
    if math.prod(row_sizes) * n_cols >= 2**63:
        raise _make_error("a shape with fewer than 2**63 elements", text)
    return math.prod(row_sizes), n_cols


def parse_dtype(text: str) -> torch.dtype:
    for dtype, names in DTYPES.items():
        if text.lower().removeprefix("torch.") in names:
            return dtype
    raise _make_error(f"one of {', '.join(names[0] for names in DTYPES.values())}", text)


def parse_target(text: str) -> str:
    """Return the architecture as a table names it: "sm_90" for "SM90" or nvcc's "sm_90a"."""
    arch = re.sub(r"^sm_?([0-9]+)a?$", r"sm_\1", text.lower())
    if arch not in NVIDIA_TARGETS and not re.fullmatch("gfx(9|1[0-9])[0-9][0-9a-f]", arch):
        raise _make_error(f"{', '.join(NVIDIA_TARGETS)} or an AMD target such as gfx942", text)
    return arch


def parse_count(text: str) -> int:
    if not re.fullmatch(_COUNT, text):
        raise _make_error("a positive integer without separators", text)
    return int(text)


def parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise _make_error("a number of seconds, 0 or more", text)
    return seconds


def parse_path(text: str) -> Path:
    """Expand `~`, which a shell leaves as it is in `--option=~/name`."""
    if not text:
        raise _make_error("a path", text)
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise _make_error("the home directory of an existing user", text) from None


def parse_plot_path(text: str) -> Path:
    if not (path := parse_path(text)).suffix:  # matplotlib would write to another file name
        raise _make_error("a file name with an extension, such as .png or .svg", text)
    return path


def parse_model(text: str) -> str:
    """Return a preset's name, a name on the Hugging Face Hub, or an existing path."""
    if text in PRESETS and Path(text, "config.json").is_file():
        raise argparse.ArgumentTypeError(
            f"{text!r} is both a preset and a directory; write ./{text} for the directory, or run "
            "elsewhere for the preset"
        )
    if text and not text.startswith((".", "/", "~")):
        return text
    if not (path := parse_path(text)).exists():
        raise _make_error("an existing model directory", text)
    return str(path.absolute())
