"""Selects how a norm's backward kernel keeps rows in registers, so that it reads them once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
from torch.torch_version import TorchVersion

from ...runtime import layouts
from ...runtime.configs import TuningKey
from ...runtime.device import DeviceInfo
from ...runtime.launch import cdiv
from ...runtime.precision import get_compute_dtype
from ...runtime.row_tiling import RowTiling, choose_row_tiling, count_fitting_stages
from .arguments import Results, Saved

MIN_ASYNC_COPY_BYTES = 4  # a narrower load cannot be prefetched into shared memory
# Rows of 6 or 7 column tiles. Narrower ones are pipelined without packing, and wider ones spill.
PACKED_WIDTHS = range(10240 + 1, 14336 + 1)
# A pair of programs loads each row twice, which pays off only if it is deeply pipelined.
MAX_UNPAIRED_COLS, MIN_PAIRED_STAGES = 10240, 3


class ResidentTiling(NamedTuple):
    """How a program keeps its rows in registers. `tiling` is None if it does not."""

    config: Any = None
    tiling: RowTiling | None = None
    n_stages: int = 1
    packs_input: bool = False
    is_paired: bool = False


def _should_pack_input(
    device_info: DeviceInfo, grads: Results, saved: Saved, grad_specs: Any
) -> bool:
    """Return whether packing the 16-bit input frees enough registers to pipeline without spills.

    Further operands cause spills, and so does the ptxas of Triton 3.6: up to 300 bytes per thread.
    """
    others = *grads[1:], saved.dequant_scales, saved.row_scales, saved.seed
    required = grad_specs.x, grad_specs.weight, grad_specs.bias
    is_basic = all(required) and all(tensor is None for tensor in others)
    return is_basic and device_info.arch == "sm_90" and TorchVersion(triton.__version__) >= "3.9"


def choose_resident_tiling(
    device_info: DeviceInfo,
    tuning_key: TuningKey,
    loads: Sequence[tuple[Any, Any, int]],
    grads: Results,
    saved: Saved,
    grad_specs: Any,
) -> ResidentTiling:
    """Return the tiling for `tuning_key`. `loads` has each matrix with its layout and alignment."""
    summed, n_cols = saved.summed, tuning_key.n_cols
    wide_loads = all(layouts.has_wide_loads(*load) for load in loads)
    can_pipeline = all(layouts.has_wide_loads(*load, MIN_ASYNC_COPY_BYTES) for load in loads)
    pipelined = *(load[0] for load in loads), saved.weight, saved.dequant_scales
    bytes_per_element = sum(t.itemsize for t in pipelined if t is not None)
    # Live values per element: the row, its gradient, and an accumulator for each parameter.
    n_sums = sum(map(bool, grad_specs._replace(x=None, residual=None)))
    n_live = 2 + n_sums + (summed.itemsize > 2) + (saved.x is not None)  # plus larger loads
    packs_input = wide_loads and (n_sums, n_live) == (2, 4) and n_cols in PACKED_WIDTHS
    packs_input = packs_input and _should_pack_input(device_info, grads, saved, grad_specs)
    n_live -= packs_input
    n_registers = n_live * get_compute_dtype(summed.dtype).itemsize // 4

    def tile_part(n_parts: int) -> ResidentTiling:
        """Return the tiling of a program that keeps one of `n_parts` of a row."""
        key = tuning_key._replace(n_cols=cdiv(n_cols, n_parts))
        config, tiling = choose_row_tiling(device_info, key, n_registers, 8, wide_loads)
        n_stages = 1
        if tiling and can_pipeline:
            n_stages = count_fitting_stages(
                device_info, config, tiling, n_parts * bytes_per_element, n_live * (n_sums > 1)
            )
        return ResidentTiling(config, tiling, n_stages, packs_input, is_paired=n_parts == 2)

    whole = tile_part(1)
    if wide_loads and whole.n_stages == 1 and n_cols > MAX_UNPAIRED_COLS:
        return half if (half := tile_part(2)).n_stages >= MIN_PAIRED_STAGES else whole
    return whole
