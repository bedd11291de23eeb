"""Flattening of contiguous rows of unaligned width into longer, 16-byte-aligned rows.

Eight rows of 50257 become one of 402056, along which a bias repeats eight times. The last flattened
row may be shorter. `kernels.flattened_rows` has the device code.
"""

import math
from typing import NamedTuple

from .layouts import Axes


class RowShape(NamedTuple):
    """The matrix shape that a kernel iterates over. `RowShape(n_rows, n_cols)` is unflattened."""

    n_rows: int
    n_cols: int
    n_flattened: int = 1  # original rows per flattened row
    last_cols: int | None = None  # the width of the last row

    @property
    def used_cols(self) -> int:
        return self.last_cols if self.last_cols and self.n_rows == 1 else self.n_cols

    def resize_rows(self, n_rows: int) -> tuple[int, int | None]:
        """Return the fields `n_rows` and `last_cols` for an input of `n_rows` original rows."""
        if self.last_cols is None:
            return n_rows, None
        n_full_rows, remainder = divmod(n_rows - 1, self.n_flattened)
        return n_full_rows + 1, (remainder + 1) * self.n_cols // self.n_flattened

    def repeat_axes(self, axes: Axes | None) -> Axes | None:
        """Return the `axes` of a per-column vector, repeated along a flattened row."""
        return axes and (axes[0], self.n_cols // self.n_flattened, 0)


def flatten_rows(
    n_rows: int, n_cols: int, multiple: int, min_flattened_rows: int = 0
) -> RowShape | None:
    """Flatten rows to a width that is a multiple of `multiple`.

    Return None if that width overflows int32, or there would be fewer than `min_flattened_rows`
    rows. Each original row of a flattened row has its own partial column sums, whose cost only a
    full row block amortizes.
    """
    n_flattened = multiple // math.gcd(multiple, n_cols)
    if n_flattened * n_cols >= 2**31 or n_rows < min_flattened_rows * n_flattened:
        return None
    row_shape = RowShape(0, n_flattened * n_cols, n_flattened, 0)
    n_flattened_rows, last_cols = row_shape.resize_rows(n_rows)
    return row_shape._replace(n_rows=n_flattened_rows, last_cols=last_cols)
