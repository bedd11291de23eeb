"""Workarounds that make Triton's interpreter reproduce a GPU's results."""

from collections.abc import Iterator
from typing import Any

import triton.language as tl

from ..internals import INTERPRETING

INTERPRETED = tl.constexpr(INTERPRETING)


def _interpreted_range(start: Any, stop: Any, step: Any, num_stages: int = 1) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


# For loops with run-time bounds, on which `range` fails in Triton 3.6 with numpy 2.4.
dynamic_range = _interpreted_range if INTERPRETING else tl.range
