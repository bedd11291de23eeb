"""Parses the command line, runs the subcommand, and reports an expected error in one line."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

import torch

from ..internals import TRITON_INSTALLED
from . import bench, check, tune

MODEL_MODULES = ("transformers", "accelerate", "compressed_tensors")
# The extra that installs each optional module.
EXTRAS = {"matplotlib": "plots", **dict.fromkeys(MODEL_MODULES, "models")}


def _get_version() -> str:
    try:
        return version("triton_ops")
    except PackageNotFoundError:
        return "from a checkout"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="triton-ops")
    parser.add_argument("--version", action="version", version=f"triton-ops {_get_version()}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for module in (check, bench, tune):
        module.add_commands(subparsers)
    args = parser.parse_args(argv)
    if not TRITON_INSTALLED:
        parser.error("this command requires Triton, which is not installed")
    try:
        args.run(args)
    except ModuleNotFoundError as error:
        if (extra := EXTRAS.get((error.name or "").partition(".")[0])) is None:
            raise
        sys.exit(f'triton-ops: requires {error.name}; run `pip install ".[{extra}]"` in a clone')
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        sys.exit(f"triton-ops: {error}")
