"""Bounds checking for Triton's interpreter: an access outside the kernel's arguments raises."""

import numpy
import torch
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from .emulator.launcher import get_address_range


def _get_address_ranges(argument):
    if isinstance(argument, tuple):
        return [address_range for item in argument for address_range in _get_address_ranges(item)]
    if not torch.is_tensor(argument) or argument.numel() == 0:
        return []
    return [get_address_range(argument)]


def install_bounds_check(monkeypatch):
    address_ranges, patched_modules, patch_language = [], {}, interpreter._patch_lang
    original_run = GridExecutor.__call__
    original_load = InterpreterBuilder.create_masked_load
    original_store = InterpreterBuilder.create_masked_store

    def check_addresses(pointers, mask):
        addresses = pointers.data[numpy.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        is_in_bounds = numpy.zeros(addresses.shape, bool)
        for start, end in address_ranges:
            is_in_bounds |= (start <= addresses) & (addresses < end)
        if not is_in_bounds.all():
            raise IndexError("access outside every argument")

    def run_checked(self, *args, **kwargs):
        patched_modules.clear()
        address_ranges[:] = _get_address_ranges((*args, *kwargs.values()))
        return original_run(self, *args, **kwargs)

    # The interpreter calls `_patch_lang` on every call of a jit function, which dominates its run
    # time. Once per module and launch is sufficient.
    def patch_language_once(function):
        module_id = id(function.__globals__)
        if module_id not in patched_modules:
            patched_modules[module_id] = patch_language(function)
        return patched_modules[module_id]

    def load_checked(self, pointers, mask, *args, **kwargs):
        check_addresses(pointers, mask)
        return original_load(self, pointers, mask, *args, **kwargs)

    def store_checked(self, pointers, value, mask, *args, **kwargs):
        check_addresses(pointers, mask)
        return original_store(self, pointers, value, mask, *args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)
    monkeypatch.setattr(GridExecutor, "__call__", run_checked)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", load_checked)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", store_checked)
