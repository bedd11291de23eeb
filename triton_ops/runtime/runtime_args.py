"""The values that may differ between calls that share a plan: row shape and dynamic scalars.

Servers and packed batches change the row count on almost every call. So a plan is made for a shape
bucket, whose row counts round up to the same power of two, and reads the rest from a `RuntimeArgs`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

Shape = tuple[int, ...]


class RuntimeArgs(dict[Callable[["RuntimeArgs"], Any], Any]):
    """A call's row shape and scalars. `runtime_args[function]` caches `function(runtime_args)`.

    The row shape is the first tensor's shape without its last dimension.
    """

    __slots__ = ("n_planned_rows", "n_rows", "planned_rows", "rows", "scalars")

    def __init__(self, rows: Shape, planned_rows: Shape, scalars: Mapping[str, float]) -> None:
        self.rows, self.planned_rows, self.scalars = rows, planned_rows, scalars
        self.n_rows, self.n_planned_rows = math.prod(rows), math.prod(planned_rows)

    def __missing__(self, function: Callable[["RuntimeArgs"], Any]) -> Any:
        self[function] = value = function(self)
        return value

    def scale_count(self, planned_count: int) -> int:
        """Scale `planned_count`, which is proportional to the planned row count, to this call."""
        return planned_count * self.n_rows // self.n_planned_rows

    def replace_rows(self, planned_shape: Shape) -> Shape:
        """Return `planned_shape` with the planned row shape replaced by this call's."""
        outer_dims = split_shape_at_rows(planned_shape, self.planned_rows)
        return planned_shape if outer_dims is None else outer_dims[0] + self.rows + outer_dims[1]


def split_shape_at_rows(shape: Shape, rows: Shape) -> tuple[Shape, Shape] | None:
    """Return the dimensions of `shape` before and after `rows`, or None if it is absent."""
    if shape[: len(rows)] == rows:
        return (), shape[len(rows) :]
    return (shape[:1], ()) if shape[1:] == rows else None  # stacked per-row values


def make_scalar_getter(name: str, default: float) -> Callable[[RuntimeArgs], float]:
    """Return a function that reads the dynamic scalar `name` of a call, or else `default`."""
    return lambda runtime_args: float(runtime_args.scalars.get(name, default))


def bucket_rows(n_rows: int) -> int:
    """Round `n_rows` up to a power of two.

    Configs are selected for this bucket, so a plan does not depend on which row count came first.
    """
    return 1 << (n_rows - 1).bit_length()
