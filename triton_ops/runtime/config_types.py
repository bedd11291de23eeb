"""Launch config types, with their tile selection and autotuning search spaces."""

import math
from itertools import product, starmap
from typing import NamedTuple

CACHE_LINE_BYTES = 128
# At this width one or two rows fill a GPU. Below it, the tile shape does not depend on `n_rows`.
VERY_WIDE_COLS = 2**18
MAX_SMALL_M = 256  # above this, loading the weight no longer dominates a matmul's time
UNLIMITED_ROWS = 2**31  # a value for `max_rows`
MAX_ACCUMULATORS_PER_THREAD = 128  # of a thread's 255 registers
MIN_SPLIT_INPUTS, MAX_SPLITS = 512, 8  # a shorter split is dominated by pipeline startup
MAX_RESIDENT_WARPS = 64  # per multiprocessor
WARP_COUNTS = (1, 2, 4, 8, 16)  # 16 AMD warps reach the limit of 1024 threads per program


def _is_power_of_two(n: int) -> bool:
    return n > 0 and n & (n - 1) == 0


class Config(NamedTuple):
    """The config of a tiled elementwise kernel.

    Sizes are in bytes, so that one config keeps the same loads in flight for every dtype.
    """

    tile_bytes: int
    max_row_bytes: int
    num_warps: int
    programs_per_multiprocessor: int = 0  # for kernels that loop over rows

    def is_valid(self) -> bool:
        return (
            all(map(_is_power_of_two, (self.tile_bytes, self.max_row_bytes)))
            and 16 <= self.max_row_bytes <= self.tile_bytes <= 2**18
            and self.num_warps in WARP_COUNTS
            and self.programs_per_multiprocessor >= 0
        )

    def list_candidates(self) -> list["Config"]:
        """Return this config, then the nearby configs that load 16 to 128 bytes per thread."""
        candidates, programs = [self], self.programs_per_multiprocessor
        for tile_factor, row_factor, warp_factor in product((1, 2, 4), (1, 4, 8), (1, 2, 4)):
            tile_bytes = self.tile_bytes * tile_factor // 2
            row_bytes = min(self.max_row_bytes * row_factor // 4, tile_bytes)
            num_warps = self.num_warps * warp_factor // 2
            if 16 <= tile_bytes // (32 * num_warps) <= 128:
                candidates.append(Config(tile_bytes, row_bytes, num_warps, programs))
        for factor in (1, 2, 8):
            candidates.append(self._replace(programs_per_multiprocessor=programs * factor // 4))
        return [config for config in dict.fromkeys(candidates) if config.is_valid()]

    def count_bytes_in_flight(self) -> int:
        """Return the maximum bytes that a multiprocessor loads concurrently from two tensors."""
        n_programs = min(MAX_RESIDENT_WARPS // self.num_warps, 32)
        return 2 * self.tile_bytes * min(self.programs_per_multiprocessor or n_programs, n_programs)

    def get_widest_tile(self, itemsize: int) -> tuple[int, int]:
        return self.tile_bytes // self.max_row_bytes, self.max_row_bytes // itemsize

    def choose_tile(self, n_rows: int, n_cols: int, itemsize: int) -> tuple[int, int]:
        """Return a tile's rows and columns. Narrow rows share a tile, to limit masked lanes."""
        rows, cols = self.get_widest_tile(itemsize)
        while cols >= 2 * n_cols or (
            -n_cols % cols > n_cols // 16 and cols * itemsize > CACHE_LINE_BYTES
        ):
            rows, cols = rows * 2, cols // 2
        while rows >= 2 * n_rows and n_cols >= VERY_WIDE_COLS:
            rows, cols = rows // 2, cols * 2
        return rows, cols

    def choose_coarse_tile(self, n_cols: int, itemsize: int) -> tuple[int, int]:
        """Return one of only two tile shapes: the widest, or one that is two cache lines wide."""
        rows, cols = self.get_widest_tile(itemsize)
        narrow_cols = min(2 * CACHE_LINE_BYTES // itemsize, cols)
        return (rows, cols) if n_cols >= 16 * cols else (rows * cols // narrow_cols, narrow_cols)


class RowConfig(NamedTuple):
    """The config of a kernel that keeps rows in registers, as power-of-two column tiles."""

    num_warps: int  # increased for rows that need more threads
    max_chunks: int  # column tiles per row; exceeded only at the kernel's maximum warp count
    # For kernels that loop over rows. More than one stage prefetches through shared memory.
    programs_per_multiprocessor: int = 0
    num_stages: int = 1

    def is_valid(self) -> bool:
        return (
            self.num_warps in WARP_COUNTS
            and 1 <= self.max_chunks <= 8
            and self.programs_per_multiprocessor >= 0
            and 1 <= self.num_stages <= 4
        )

    def count_bytes_in_flight(self) -> int:
        """See `Config.count_bytes_in_flight`. A warp loads 512 bytes of each column tile."""
        n_warps = self.num_warps * self.programs_per_multiprocessor or MAX_RESIDENT_WARPS
        return 2 * 512 * n_warps * self.max_chunks * max(self.num_stages - 1, 1)

    def list_candidates(self) -> list["RowConfig"]:
        """Return this config, then the rest of the search space."""
        if not self.programs_per_multiprocessor:
            alternatives = list(starmap(RowConfig, product(WARP_COUNTS[:4], (1, 2, 3, 5, 8))))
        else:
            search_space = product((4, 8), (1, 3, 5), (8, 16, 32), (1, 3))
            alternatives = [
                RowConfig(num_warps, max_chunks, resident_warps // num_warps, num_stages)
                for num_warps, max_chunks, resident_warps, num_stages in search_space
            ]
        return list(dict.fromkeys([self, *alternatives]))


class MatmulConfig(NamedTuple):
    """The config of the small-M quantized matmul, in which each warp reduces its own range of K."""

    # Upper bounds: a plan lowers them for load balance, or to fit the device's resources.
    tile_outputs: int
    num_warps: int
    num_stages: int
    max_rows: int  # a larger M uses the tiled kernel

    def is_valid(self) -> bool:
        return (
            self.tile_outputs in (16, 32, 64)
            and self.num_warps in WARP_COUNTS[:4]
            and 1 <= self.num_stages <= 8
            and 0 <= self.max_rows <= MAX_SMALL_M
        )

    def count_bytes_in_flight(self) -> int:
        """See `Config.count_bytes_in_flight`. Assume two programs and an 8-bit weight."""
        return 2 * 128 * self.tile_outputs * self.num_warps * (self.num_stages - 1)

    def list_candidates(self) -> list["MatmulConfig"]:
        """Return this config, one that selects the tiled kernel, then the search space."""
        search_space = product((16, 32, 64), (2, 4, 8), (3, 5), [MAX_SMALL_M])
        return [self, self._replace(max_rows=0), *starmap(MatmulConfig, search_space)]

    def choose_tile(
        self, n_rows: int, n_layers: int, n_cols: int, multiprocessors: int
    ) -> tuple[int, int]:
        """Return an output tile's rows and columns. A warp accumulates `n_layers` such tiles."""
        rows = min(max(n_rows, 8), 32)
        max_cols = max(min(self.tile_outputs, 1024 // rows) // n_layers, 16)

        def estimate_time(cols: int) -> int:
            # Loading the input costs each program about as much as 12 rows of the weight.
            return math.ceil(n_cols / cols / multiprocessors) * (n_layers * cols + 12)

        return rows, min([cols for cols in (64, 32, 16) if cols <= max_cols], key=estimate_time)


class TiledConfig(NamedTuple):
    """The config of the large-M quantized matmul, in which the warps share an output tile."""

    # Upper bounds: a plan shrinks tiles that would not fit or would underutilize the GPU.
    tile_rows: int
    tile_outputs: int
    tile_inputs: int
    num_warps: int
    num_stages: int
    warps_per_multiprocessor: int  # split-K adds programs up to this occupancy; 0 disables it
    max_rows: int  # a larger M uses PyTorch's matmul

    def is_valid(self) -> bool:
        return (
            self.tile_rows in (16, 32, 64, 128, 256)
            and self.tile_outputs in (64, 128, 256)
            and self.tile_inputs in (64, 128)
            and self.num_warps in (4, 8)
            and 1 <= self.num_stages <= 8
            and 0 <= self.warps_per_multiprocessor <= MAX_RESIDENT_WARPS
            and 0 <= self.max_rows <= UNLIMITED_ROWS
        )

    def count_bytes_in_flight(self) -> int:
        """See `Config.count_bytes_in_flight`. Assume two programs and 8-bit operands."""
        return 2 * self.tile_inputs * (self.tile_outputs + self.tile_rows) * (self.num_stages - 1)

    def list_candidates(self) -> list["TiledConfig"]:
        """Return this config, one that selects PyTorch's matmul, then the search space."""
        tiles = ((64, 64, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8))
        alternatives = [
            TiledConfig(rows, outputs, 128, num_warps, num_stages, occupancy, UNLIMITED_ROWS)
            for (rows, outputs, num_warps), num_stages, occupancy in product(tiles, (3, 4), (8, 16))
        ]
        return [self, self._replace(max_rows=0), *alternatives]

    def get_max_splits(self, n_rows: int, n_inputs: int) -> int:
        # A split writes and reads 8 bytes per row, which must not exceed its 8-bit weight traffic.
        min_inputs = max(MIN_SPLIT_INPUTS, 8 * n_rows)
        limit = MAX_SPLITS if self.warps_per_multiprocessor else 1
        return max(min(n_inputs // min_inputs, limit), 1)

    def choose_tile(
        self, n_rows: int, n_cols: int, n_accumulators: int, min_tiles: int
    ) -> tuple[int, int, int]:
        """Return a tile's rows and columns, and its warp count (at most 4 per 64 columns).

        Each column of tiles reads the whole input from the L2 cache, so wide tiles are preferred.
        """
        rows, cols = min(self.tile_rows, max(n_rows, 16)), self.tile_outputs
        for smaller_tile in ((min(rows, 128), cols), (min(rows, 64), cols), (min(rows, 64), 64)):
            if math.ceil(n_rows / rows) * math.ceil(n_cols / cols) < min_tiles:
                rows, cols = smaller_tile
        num_warps = min(self.num_warps, cols // 16)
        while rows * cols * n_accumulators > MAX_ACCUMULATORS_PER_THREAD * 32 * num_warps:
            rows, cols = (rows, cols // 2) if cols > 16 * num_warps else (rows // 2, cols)
        return rows, cols, num_warps
