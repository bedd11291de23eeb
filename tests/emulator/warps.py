"""Warp-level collective instructions: shuffles, reductions and matrix operations."""

import numpy as np

from .formats import FLOAT_BITS, SIGNED, UNSIGNED, count_bits, decode


def execute_shfl(machine, modifiers, types, destination, a, b, c, member_mask):
    b, c = machine.read_bits(b, 32).astype(np.int64) & 31, machine.read_bits(c, 32).astype(np.int64)
    lane_id, segment_mask = machine.lane_id, (c >> 8) & 31
    min_lane = lane_id & segment_mask
    max_lane = min_lane | (c & 31 & ~segment_mask)
    sources = {"bfly": lane_id ^ b, "up": lane_id - b, "down": lane_id + b}
    source = (sources | {"idx": min_lane | b & ~segment_mask})[modifiers[1]]
    is_valid = source >= max_lane if modifiers[1] == "up" else source <= max_lane
    indices = machine.lanes - lane_id + np.where(is_valid, source, lane_id)
    result = machine.broadcast(machine.read_bits(a, 32))[indices]
    for name, value in zip(destination.split("|"), (result, is_valid), strict=False):
        machine.write(name, value)


def execute_redux(machine, modifiers, types, destination, a, member_mask):
    assert (machine.read_bits(member_mask, 32) == 2**32 - 1).all(), "member_mask must be full"
    values = machine.broadcast(machine.read(a, types[0])).reshape(-1, 32)
    functions = {"add": np.add, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    functions |= {"max": np.maximum, "min": np.minimum}
    if types[0] == "f32" and "NaN" not in modifiers:
        functions |= {"max": np.fmax, "min": np.fmin}
    values = np.abs(values) if "abs" in modifiers else values
    machine.write(destination, functions[modifiers[1]].reduce(values, 1).repeat(32), types[0])


def _get_address_lanes(machine, modifiers, count):
    """Return the mask of lanes that supply row addresses: lanes 8i to 8i + 7 for matrix i."""
    assert "m8n8" in modifiers, modifiers
    mask = machine.lane_id < 8 * count
    return mask if machine.mask is None else mask & machine.mask


def execute_ldmatrix(machine, modifiers, types, destination, address):
    mask = _get_address_lanes(machine, modifiers, len(destination))
    rows = machine.load("shared", address, 16, 8, mask).reshape(-1, 4, 8, 8)
    rows = rows.swapaxes(2, 3) if "trans" in modifiers else rows
    for i, name in enumerate(destination):
        machine.write(name, np.ascontiguousarray(rows[:, i]).view(np.uint32).ravel())


def execute_stmatrix(machine, modifiers, types, address, values):
    rows = np.zeros((machine.n_lanes // 32, 4, 8, 8), np.uint16)
    for i, name in enumerate(values):
        words = machine.broadcast(machine.read_bits(name, 32)).copy()
        rows[:, i] = words.view(np.uint16).reshape(-1, 8, 8)
    rows = rows.swapaxes(2, 3) if "trans" in modifiers else rows
    mask = _get_address_lanes(machine, modifiers, len(values))
    machine.store("shared", address, rows.reshape(-1, 8), mask)


def _read_fragment(machine, name, ptx_type):
    """Return register `name` of each warp as 8 rows, each with the 16 bytes of four lanes."""
    words = machine.broadcast(machine.read_bits(name, 32)).copy()
    raw = words.view(UNSIGNED[count_bits(ptx_type)]).reshape(machine.n_lanes // 32, 8, -1)
    if ptx_type in FLOAT_BITS:
        return decode(raw & 0xFFFFE000 if ptx_type == "tf32" else raw, ptx_type)
    return (raw.view(SIGNED[8]) if ptx_type == "s8" else raw).astype(np.float64)


def execute_mma(machine, modifiers, types, destination, a, b, c):
    assert types[0] in ("f32", "s32") and modifiers[2].startswith("m16n8"), modifiers
    a = [_read_fragment(machine, name, types[1]) for name in a]
    a = np.concatenate([np.concatenate(a[i::2], 2) for i in range(2)], 1)
    b = np.concatenate([_read_fragment(machine, name, types[2]) for name in b], 2)
    product = (a @ b.swapaxes(1, 2)).reshape(-1, 2, 8, 4, 2)
    totals = [
        product[:, i // 2, :, :, i % 2].ravel() + machine.read(c[i], types[0]) for i in range(4)
    ]
    for name, total in zip(destination, totals, strict=True):
        machine.write(name, total if types[0] == "f32" else total.astype(np.int64), types[0])
