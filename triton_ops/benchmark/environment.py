"""Describes the hardware and the library versions that a measurement is taken with."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from .baselines import LIGER_INSTALLED

NO_GPU = "none"


def describe_setup() -> dict[str, str]:
    """Return the names of the GPU and the CPU, and the versions of Python and the libraries."""
    import triton

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))
    return {
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else NO_GPU,
        "CPU": cpu[1] if cpu else platform.machine(),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Triton": triton.__version__,
        "Liger-Kernel": version("liger_kernel") if LIGER_INSTALLED else "not installed",
    }


def format_setup(setup: dict[str, str]) -> str:
    return ", ".join(f"{name}: {value}" for name, value in setup.items())


def count_workers() -> int:
    """Return how many worker processes to start: one per available core, up to 16."""
    return min(len(os.sched_getaffinity(0)), 16)
