"""A Triton driver that compiles for a target GPU without that GPU, and launches nothing.

With it, the `triton` backend runs CPU tensors through the real launch path. Outputs stay
uninitialized unless the driver's `execute` callback is set. Install it only in a process that will
run no real kernel afterwards.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from triton.backends.compiler import GPUTarget

from ..internals import driver

# The multiprocessor count of a common GPU of each target: T4, A100, RTX 3090, RTX 4090, H100,
# B200, RTX 5090 and MI300X.
TARGETS = {
    "sm_75": 40, "sm_80": 108, "sm_86": 82, "sm_89": 128, "sm_90": 132, "sm_100": 148,
    "sm_120": 170, "gfx942": 304,
}  # fmt: skip
# The shared memory limit per program. Any other target has 65536 bytes.
MAX_SHARED_BYTES = {
    **dict.fromkeys(("sm_80", "sm_87"), 166912),
    **dict.fromkeys(("sm_86", "sm_89", "sm_120", "sm_121"), 101376),
    **dict.fromkeys(("sm_90", "sm_100", "sm_103"), 232448),
}


class Binary(NamedTuple):
    """A compiled kernel, which is also the driver's module and function handle."""

    name: str
    code: bytes
    device: str


class LaunchRecord(NamedTuple):
    """The arguments of one call to Triton's launcher."""

    grid: tuple[int, int, int]
    stream: int
    binary: Binary
    metadata: Any
    hooks: tuple[Any, Any, Any]  # the hook metadata, the enter hook and the exit hook
    arguments: tuple[Any, ...]
    names: list[str]

    @property
    def named_arguments(self) -> dict[str, Any]:
        return dict(zip(self.names, self.arguments, strict=True))


class CompileOnlyDriver:
    """Simulates one device per architecture, identified by a name such as "sm_90"."""

    def __init__(self, device: str) -> None:
        self.utils = self
        self.device = device
        self.stream = 0
        # Called for each launch with the kernel's source and metadata, the grid and the arguments.
        self.execute: Callable[..., None] | None = None
        self._records: list[LaunchRecord] | None = None

    @contextmanager
    def record_launches(self) -> Iterator[list[LaunchRecord]]:
        """Yield a list that collects the launches inside the block."""
        self._records = records = list[LaunchRecord]()
        try:
            yield records
        finally:
            self._records = None

    def get_current_device(self) -> str:
        return self.device

    def set_current_device(self, device: str) -> None:
        self.device = device

    @contextmanager
    def use_device(self, device: str) -> Iterator[None]:
        """Make `device` current inside the block, like `torch.cuda.device`."""
        previous_device, self.device = self.device, device
        try:
            yield
        finally:
            self.device = previous_device

    def get_current_target(self) -> GPUTarget:
        if self.device.startswith("sm_"):
            return GPUTarget("cuda", int(self.device[3:]), 32)
        return GPUTarget("hip", self.device, 64 if self.device.startswith("gfx9") else 32)

    def get_current_stream(self, device: str) -> int:
        return self.stream

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {
            "max_shared_mem": MAX_SHARED_BYTES.get(device, 65536),
            "multiprocessor_count": TARGETS.get(device, 100),
        }

    def load_binary(self, name: str, code: bytes, shared: int, device: str) -> tuple[Any, ...]:
        binary = Binary(name, code, device)
        return binary, binary, 0, 0, 1024  # module, function, registers, spills, thread limit

    def unload_module(self, module: Binary) -> None:
        """Do nothing, since `load_binary` loads nothing."""

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return functools.partial(self._launch, source, metadata)

    def _launch(
        self, source: Any, metadata: Any, x: int, y: int, z: int, stream: Any, binary: Binary,
        packed_metadata: Any, hook_metadata: Any, enter_hook: Any, exit_hook: Any, *arguments: Any,
    ) -> None:  # fmt: skip
        grid, hooks, names = (x, y, z), (hook_metadata, enter_hook, exit_hook), source.fn.arg_names
        if self._records is not None:
            record = LaunchRecord(grid, stream, binary, packed_metadata, hooks, arguments, names)
            self._records.append(record)
        if self.execute:
            self.execute(source, metadata, grid, arguments)


def install_driver(target: str) -> CompileOnlyDriver:
    """Make the compile-only driver Triton's active driver, with `target` as its current device."""
    # A singleton, because compiled kernels stay bound to the driver that loaded them.
    _DRIVER.set_current_device(target)
    driver.set_active(_DRIVER)
    return _DRIVER


_DRIVER = CompileOnlyDriver("sm_90")
