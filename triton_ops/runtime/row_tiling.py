"""Distribution of whole rows over a program's threads. `kernels.rows` has the device code."""

from typing import NamedTuple

from .config_types import RowConfig
from .configs import TuningKey, load_defaults
from .device import DeviceInfo
from .launch import cdiv

# A thread holds 8 adjacent columns of each column tile: a 16-byte load of 16-bit values. Narrower
# loads need more registers, so a thread then holds half as many.
COLS_PER_THREAD = 8
# A narrower column tile would not fill a cache line.
MIN_TILE_COLS = 64
# The rest of a multiprocessor's 65536 registers are for addresses and temporaries. So a norm keeps
# 16-bit rows of up to 32768 columns in registers in the forward pass (16384 with a residual), and
# 8192 in the backward pass.
REGISTERS_FOR_ROWS = 49152
MAX_COL_TILES = 8  # the loop over them is unrolled
NON_PIPELINE_BYTES = 8 * 1024  # shared memory for the row reductions
PIPELINED_BYTES_PER_ROW = 48  # up to six float64 statistics and scales


class RowTiling(NamedTuple):
    num_warps: int
    tiles_per_row: int
    rows: int
    cols: int

    def get_constants(self) -> dict[str, int]:
        return {"TILES_PER_ROW": self.tiles_per_row, "TILE_ROWS": self.rows, "TILE_COLS": self.cols}


# For rows that do not fit in registers.
MULTI_PASS_TILING = RowTiling(num_warps=16, tiles_per_row=1, rows=1, cols=4096)
# Wider rows are split, at the cost of one more launch, because a few would underutilize the GPU.
MAX_UNSPLIT_COLS = 2**17
MIN_SPLIT_COLS, MAX_SPLITS = 4 * MULTI_PASS_TILING.cols, 256


def split_row(n_cols: int) -> tuple[int, int]:
    """Return the count and width of the splits of a multi-pass row. Each split gets a program."""
    if n_cols <= MAX_UNSPLIT_COLS:
        return 1, n_cols
    split_cols = MIN_SPLIT_COLS * cdiv(n_cols, MIN_SPLIT_COLS * MAX_SPLITS)
    return cdiv(n_cols, split_cols), split_cols


def get_register_limit(num_warps: int, uses_few_registers: bool) -> int:
    """Return `maxnreg` for a kernel. Without it, ptxas sometimes spills to save a few registers."""
    return min(2048 // num_warps, 128 if uses_few_registers else 255)


def get_max_vector_cols(tiling: RowTiling, itemsize: int) -> int | None:
    """Return the maximum adjacent columns per thread, or None to let the compiler choose.

    With any 16-bit tensor in the kernel, the compiler chooses 8. For a float32 row that is two
    accesses, each of which uses half of every sector that it touches.
    """
    return 4 if itemsize == 4 and tiling.cols > 4 else None


def count_fitting_stages(
    device_info: DeviceInfo,
    config: RowConfig,
    tiling: RowTiling,
    bytes_per_element: int,
    live_registers: int,
) -> int:
    """Return the number of pipeline stages, up to `config.num_stages`, that fit shared memory.

    All stages but one prefetch tiles into shared memory while the program computes.
    `live_registers` is the number of registers per element that stay live between rows.
    """
    if device_info.arch.startswith("gfx"):  # AMD's compiler pipelines differently
        return 1
    row_cols = tiling.tiles_per_row * tiling.cols
    if live_registers * tiling.rows * row_cols >= REGISTERS_FOR_ROWS:
        return 1  # pipelining needs registers too, and would spill
    conversion_bytes = tiling.rows * tiling.cols * 8  # a layout conversion of one column tile
    program_bytes = device_info.shared_bytes // config.programs_per_multiprocessor
    free_bytes = max(program_bytes - NON_PIPELINE_BYTES - conversion_bytes, 0)
    stage_bytes = tiling.rows * (row_cols * bytes_per_element + PIPELINED_BYTES_PER_ROW)
    return min(config.num_stages, 1 + free_bytes // stage_bytes)


def choose_exclusive_stages(
    device_info: DeviceInfo, tiling: RowTiling, bytes_per_element: int
) -> int:
    """Return 3 pipeline stages for a program of 16 warps if they fit, otherwise 1.

    Such a program is alone on its multiprocessor, so only pipelining overlaps loads with compute.
    """
    config = RowConfig(16, MAX_COL_TILES, programs_per_multiprocessor=1, num_stages=3)
    n_stages = count_fitting_stages(device_info, config, tiling, bytes_per_element, 0)
    # With two stages, the single buffer is refilled too late to offset the shared memory copy.
    return n_stages if (tiling.num_warps, n_stages) == (16, 3) else 1


def choose_row_tiling(
    device_info: DeviceInfo,
    tuning_key: TuningKey,
    registers_per_element: int,
    max_warps: int,
    wide_loads: bool,
) -> tuple[RowConfig, RowTiling | None]:
    """Return the config for `tuning_key`, and its tiling or None if a row exceeds the registers."""
    # Two programs of 8 warps share a multiprocessor, so that one loads while the other computes. A
    # program of 16 warps would occupy it alone.
    uses_few_registers = (
        wide_loads and registers_per_element == 1 and tuning_key.tensor_dtype.itemsize == 2
    )
    if uses_few_registers and tuning_key.n_cols <= MAX_COL_TILES * 8 * 32 * COLS_PER_THREAD:
        max_warps = 8

    def compute_tiling(config: RowConfig) -> RowTiling | None:
        return _tile_rows(config, tuning_key.n_cols, registers_per_element, max_warps, wide_loads)

    def fits(config: RowConfig) -> bool:
        return compute_tiling(config) is not None

    default = load_defaults()[tuning_key.kernel, tuning_key.default_key]
    config = device_info.get_config(tuning_key, fits) if fits(default) else default
    return config, compute_tiling(config)


def _tile_rows(
    config: RowConfig, n_cols: int, registers_per_element: int, max_warps: int, wide_loads: bool
) -> RowTiling | None:
    """Return `config`'s tiling of rows of `n_cols`, or None if a row exceeds the registers."""
    if not wide_loads:  # each element's load then has its own address and mask
        registers_per_element += 2
    cols_per_thread = COLS_PER_THREAD if wide_loads else COLS_PER_THREAD // 2
    cols_per_warp = 32 * cols_per_thread

    def count_fitting_tiles(num_warps: int) -> int:
        # A thread has at most 255 registers, a limit that it reaches at 8 warps.
        registers_per_tile = max(num_warps, 8) * cols_per_warp * registers_per_element
        return min(REGISTERS_FOR_ROWS // registers_per_tile, MAX_COL_TILES)

    cols = min(MIN_TILE_COLS, 1 << (n_cols - 1).bit_length())
    while cols <= max_warps * cols_per_warp:
        num_warps = max(config.num_warps, cols // cols_per_warp)
        tiles_per_row = cdiv(n_cols, cols)
        is_widest = cols == max_warps * cols_per_warp
        if tiles_per_row <= count_fitting_tiles(num_warps) and (
            is_widest or tiles_per_row <= config.max_chunks
        ):
            rows = num_warps * cols_per_warp // max(cols, cols_per_thread)
            # For very narrow rows, a thread loads two, to keep enough loads in flight.
            if wide_loads and tiles_per_row == 1 and count_fitting_tiles(num_warps) >= 4:
                rows *= 2
            return RowTiling(num_warps, tiles_per_row, rows, cols)
        cols *= 2
    return None
