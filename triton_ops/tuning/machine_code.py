"""Reads registers, spills, instruction counts and access widths from a compiled kernel."""

import functools
import re
import subprocess
import tempfile
from collections import Counter

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*)")
_ACCESS_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


def _run_cuobjdump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class MachineCode:
    """An NVIDIA binary. Its instructions are decoded on first use, since that is slow."""

    def __init__(self, cubin: bytes) -> None:
        (usage,) = re.findall(r"REG:(\d+) STACK:(\d+)", _run_cuobjdump(cubin, "-res-usage"))
        self.registers, self.spilled_bytes = map(int, usage)
        self._cubin = cubin

    @functools.cached_property
    def listing(self) -> list[tuple[str, ...]]:
        """Each instruction's address, predicate, opcode and operands."""
        return _INSTRUCTION.findall(_run_cuobjdump(self._cubin, "-sass"))

    def count_accesses(self, opcode: str) -> Counter[int]:
        """Return the number of `opcode` instructions, such as "LDG" or "STG", by width in bytes."""
        sizes: Counter[int] = Counter()
        for _, _, instruction, _ in self.listing:
            name, *modifiers = instruction.split(".")
            if name == opcode:
                sizes[next((_ACCESS_BYTES[m] for m in modifiers if m in _ACCESS_BYTES), 4)] += 1
        return sizes

    def count_loads(self) -> Counter[int]:
        """Return the number of global loads, to registers or shared memory, by width in bytes."""
        return self.count_accesses("LDG") + self.count_accesses("LDGSTS")


@functools.cache
def disassemble(cubin: bytes) -> MachineCode:
    return MachineCode(cubin)


def read_resources(binary: bytes, arch: str) -> tuple[int, int, int | None]:
    """Return the registers, spilled bytes and widest load (None on AMD) of `binary`."""
    if arch.startswith("sm_"):
        code = disassemble(binary)
        return code.registers, code.spilled_bytes, max(code.count_loads())
    spilled_bytes = 4 * _read_amd_metadata(binary, b".vgpr_spill_count")
    return _read_amd_metadata(binary, b".vgpr_count"), spilled_bytes, None


def _read_amd_metadata(hsaco: bytes, key: bytes) -> int:
    """Return the integer that follows `key` in the MessagePack metadata note of `hsaco`."""
    # A tag below 0x80 is the value. The tags 0xCC and 0xCD precede a value of 1 and 2 bytes.
    tag, *payload = hsaco.partition(key)[2][:3]
    return tag if tag < 0x80 else int.from_bytes(bytes(payload[: tag - 0xCB]), "big")
