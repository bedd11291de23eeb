"""Converts the arguments of Triton's launcher, and runs the kernel on the emulated machine."""

import functools
import math
import os
import struct
from pathlib import Path

import numpy as np
from triton.runtime.cache import get_cache_manager

from triton_ops.tuning import compile_only_driver

from .machine import DeviceFault, Machine
from .parse import parse

THREADS_PER_BATCH = 2**15  # amortizes numpy's per-call overhead, and still fits the CPU cache
GRID_LIMITS = (2**31, 2**16, 2**16)


def get_address_range(tensor):
    """Return the half-open range of byte addresses that `tensor` occupies."""
    last_index = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last_index + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + size


def _flatten_arguments(types, values):
    for type_name, value in zip(types, values, strict=True):
        if isinstance(type_name, tuple):
            yield from _flatten_arguments(type_name, value)
        elif type_name != "constexpr":
            yield type_name, value


def _encode_argument(type_name, value):
    if type_name.startswith("*"):
        return value.data_ptr()
    if type_name in ("fp32", "fp64"):
        return int.from_bytes(struct.pack("<f" if type_name == "fp32" else "<d", value), "little")
    count = 2 ** int(type_name[1:])
    min_value = -count // 2 if type_name.startswith("i") and count > 2 else 0
    if not min_value <= value < min_value + count:
        raise DeviceFault(f"a kernel argument must fit in {type_name}, got {value}")
    return int(value)


@functools.cache
def _load_program(cache_key, name):
    return parse(Path(get_cache_manager(cache_key).get_file(f"{name}.ptx")).read_text())


def execute(source, metadata, grid, arguments):
    """Run one kernel launch. This is the compile-only driver's `execute` callback."""
    if any(size >= limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
        raise DeviceFault(f"grid is too large: its sizes must be below {GRID_LIMITS}, got {grid}")
    program = _load_program(metadata.hash, metadata.name)
    typed_arguments = list(_flatten_arguments(source.signature.values(), arguments))
    params = [_encode_argument(type_name, value) for type_name, value in typed_arguments]
    params += [0] * (len(program.params) - len(params))  # Triton's scratch buffers, unused here
    spans = [
        get_address_range(value)
        for type_name, value in typed_arguments
        if type_name.startswith("*")
    ]
    n_programs, batch_size = math.prod(grid), max(THREADS_PER_BATCH // program.n_threads, 1)
    for start in range(0, n_programs, batch_size):
        indices = np.arange(start, min(start + batch_size, n_programs))
        Machine(program, params, spans, grid, metadata.shared, indices).run()


def install_emulator(arch):
    """Compile every launch for `arch`, and execute it on the CPU."""
    # The emulator implements `mma.sync`, but not the asynchronous matmuls of sm_90 and sm_100.
    os.environ |= {"DISABLE_MMA_V3": "1", "DISABLE_MMA_V5": "1"}
    compile_only_driver.install_driver(arch).execute = execute
