"""Runs a kernel for many threads at once. Each register is an array with one lane per thread."""

import ctypes
import functools
import re

import numpy as np

from . import instructions
from .formats import FLOAT_BITS, SIGNED, UNSIGNED, count_bits, decode, encode
from .parse import COLLECTIVE_OPS, JUMP_OPS

FINISHED = 2**30


class DeviceFault(RuntimeError):
    """An error that a GPU would report, such as an illegal address, or silent memory corruption."""


def _map_memory(start, end):
    """Return `start` rounded down to 16 bytes, and a byte array of the memory up to `end`."""
    origin = start - start % 16
    size = -(-(end - origin) // 16) * 16
    return origin, np.frombuffer((ctypes.c_char * size).from_address(origin), np.uint8)


class Machine:
    def __init__(self, program, params, spans, grid, shared_bytes, programs):
        """Prepare the flat grid indices `programs`, which may access the address ranges `spans`."""
        self.program, self.spans = program, spans
        self.n_lanes = len(programs) * program.n_threads
        lanes = np.arange(self.n_lanes)
        self.program_index, tid = np.divmod(lanes, program.n_threads)
        self.lanes, self.lane_id = lanes, lanes % 32
        z, y, x = np.unravel_index(np.asarray(programs)[self.program_index], grid[::-1])
        registers = {"%tid.x": tid, "%laneid": self.lane_id, "%warpid": tid // 32}
        registers |= {"%tid.y": [0], "%tid.z": [0], "%ntid.x": [program.n_threads]}
        registers["global_smem"] = [0]
        for axis, index, size in zip("xyz", (x, y, z), grid, strict=True):
            registers |= {f"%ctaid.{axis}": index, f"%nctaid.{axis}": [size]}
        self.registers = {name: np.asarray(value, np.uint32) for name, value in registers.items()}
        # A parameter's name is its address, which a kernel can select at run time.
        pairs = zip(program.params.values(), params, strict=True)
        self.params = np.array([value % 2**bits for bits, value in pairs], np.uint64)
        for index, name in enumerate(program.params):
            self.registers[name] = np.array([8 * index], np.uint64)
        self.shared_bytes = shared_bytes
        self.shared_stride = -(-shared_bytes // 16) * 16
        self.shared = np.full(len(programs) * self.shared_stride, 0xFF, np.uint8)
        self.mask = None  # None when every lane is active

    def run(self):
        """Run the kernel, always taking the earliest runnable block so that branches reconverge."""
        blocks, next_block = self.program.blocks, np.zeros(self.n_lanes, np.int64)
        with np.errstate(all="ignore"):
            while len(waiting := np.unique(next_block[next_block < len(blocks)])):
                for index in waiting:
                    active = next_block == index
                    if any(i.op in COLLECTIVE_OPS for i in blocks[index]):
                        has_arrived = active | (next_block == FINISHED)
                        is_ready = has_arrived.reshape(-1, self.program.n_threads).all(1)
                        active &= is_ready[self.program_index]
                    if active.any():
                        break
                else:
                    raise DeviceFault("the threads of a program wait at different barriers")
                next_block[active] = index + 1
                self._run_block(blocks[index], None if active.all() else active, next_block)

    def _run_block(self, block, active, next_block):
        for instruction in block:
            self.mask, self.instruction = active, instruction
            if instruction.predicate:
                predicate = self.broadcast(self.read_bits(instruction.predicate, 1))
                if not predicate.all():
                    self.mask = predicate if active is None else predicate & active
            if instruction.op in JUMP_OPS:
                taken = slice(None) if self.mask is None else self.mask
                next_block[taken] = self.broadcast(self._get_jump_target(instruction))[taken]
            elif self.mask is None or self.mask.any():
                instructions.execute(self, instruction)

    def _get_jump_target(self, instruction):
        labels, args = self.program.labels, instruction.args
        if instruction.op == "bra":
            return np.array([labels[args[0]]])
        if instruction.op == "brx":
            table = np.array([labels[name] for name in labels[args[1]]])
            return table.take(self.read_bits(args[0], 32), mode="clip")
        return np.array([FINISHED])

    def broadcast(self, values):
        return values if len(values) == self.n_lanes else np.broadcast_to(values, self.n_lanes)

    def read_bits(self, name, bits):
        """Return the bits of a register or literal `name`. A uniform value has a single element."""
        if (value := self.registers.get(name)) is None:
            return ~self.read_bits(name[1:], 1) if name[0] == "!" else _parse_literal(name, bits)
        return value.astype(UNSIGNED[bits], copy=False)

    def read(self, name, ptx_type):
        """Return `name` as float64, a signed integer or an unsigned integer, by `ptx_type`."""
        raw = self.read_bits(name, count_bits(ptx_type))
        if ptx_type in FLOAT_BITS:
            return decode(raw, ptx_type)
        return raw.view(SIGNED[count_bits(ptx_type)]) if ptx_type[0] == "s" else raw

    def write(self, name, value, ptx_type=None, rounding="rn"):
        """Write `value` to the active lanes of register `name`, sign-extending a signed value."""
        if name == "_":
            return
        if ptx_type in FLOAT_BITS:
            value = encode(value, ptx_type, rounding)
        declared = self.program.register_bits
        bits = declared.get(name) or declared[name.rstrip("0123456789")]
        value = value.astype(UNSIGNED[bits], copy=False)
        if self.mask is not None:
            value = np.where(self.mask, value, self.read_bits(name, bits))
        self.registers[name] = value

    def resolve_addresses(self, space, address, size, mask=None):
        """Yield each byte array that `address` accesses, with the lanes and their byte offsets."""
        mask = self.mask if mask is None else mask
        lanes = self.lanes if mask is None else np.flatnonzero(mask)
        base = self.read_bits(address[0], 32 if space == "shared" else 64)
        offset = base.dtype.type(address[1] % 2 ** (8 * base.itemsize))
        addresses = (self.broadcast(base)[lanes] + offset).astype(np.int64)
        if (addresses % size).any():
            raise DeviceFault(f"misaligned address in `{self.instruction.text}`")
        if space == "shared":
            if (addresses + size > self.shared_bytes).any():
                raise DeviceFault(f"address outside shared memory in `{self.instruction.text}`")
            yield self.shared, lanes, addresses + self.program_index[lanes] * self.shared_stride
            return
        while len(lanes):
            spans = [span for span in self.spans if span[0] <= addresses[0] <= span[1] - size]
            if not spans:
                raise DeviceFault(f"address outside every argument in `{self.instruction.text}`")
            start, end = spans[0]
            origin, memory = _map_memory(start, end)
            is_inside = (start <= addresses) & (addresses + size <= end)
            yield memory, lanes[is_inside], addresses[is_inside] - origin
            lanes, addresses = lanes[~is_inside], addresses[~is_inside]

    def load(self, space, address, bits, count, mask=None):
        values, size = np.zeros((self.n_lanes, count), UNSIGNED[bits]), bits // 8 * count
        for memory, lanes, offsets in self.resolve_addresses(space, address, size, mask):
            values[lanes] = memory.view(values.dtype).reshape(-1, count)[offsets // size]
        return values

    def store(self, space, address, values, mask=None):
        size = values.itemsize * values.shape[1]
        for memory, lanes, offsets in self.resolve_addresses(space, address, size, mask):
            memory.view(values.dtype).reshape(-1, values.shape[1])[offsets // size] = values[lanes]


@functools.cache
def _parse_literal(text, bits):
    """Return the bits of the literal `text`, or all ones if it names an unwritten register."""
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", text):
        value = int(text[2:], 16)
    else:
        value = int(text.rstrip("U"), 0) if text[0] in "-0123456789" else -1
    return np.array([value != 0 if bits == 1 else value % 2**bits], UNSIGNED[bits])
