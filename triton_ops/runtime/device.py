"""Properties of the device that a plan targets, from Triton's active driver."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..internals import INTERPRETING, driver, get_strided_allocator, is_real_driver
from .configs import TuningKey, choose_config
from .layouts import compute_contiguous_strides
from .runtime_args import RuntimeArgs
from .specs import TensorSpec

# Used by the interpreter. A low count makes plans select large tiles, which it runs fastest.
DEFAULT_MULTIPROCESSORS = 2


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    device: torch.device
    arch: str  # such as "sm_90", "gfx942" or "interpreter"
    multiprocessors: int
    shared_bytes: int  # maximum shared memory per program

    @property
    def supports_fp8_cast(self) -> bool:
        """Whether `.to` rounds to fp8 correctly.

        Older targets lack the e4m3 type or round twice, and the interpreter rounds incorrectly.
        """
        return self.arch.startswith("sm_") and int(self.arch[3:]) >= 90

    @property
    def supports_fp8_matmul(self) -> bool:
        """Whether `torch._scaled_mm` accepts e4m3 on this device."""
        return self.arch.startswith("sm_") and int(self.arch[3:]) >= 89

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton compiles `tl.dot` to tensor core instructions: not before sm_80."""
        return not self.arch.startswith("sm_") or int(self.arch[3:]) >= 80

    def is_saturated_by(self, n_bytes: int) -> bool:
        """Return whether an input of `n_bytes` has a large tile for every multiprocessor."""
        return n_bytes >= 16384 * self.multiprocessors

    def get_config(
        self, tuning_key: TuningKey, fits: Callable[[Any], bool] = lambda config: True
    ) -> Any:
        return choose_config(tuning_key, self.arch, fits).config

    def make_allocator(
        self, spec: TensorSpec, has_dynamic_rows: bool = True
    ) -> Callable[[RuntimeArgs], Tensor]:
        """Return a function that allocates an uninitialized tensor of `spec` on each call.

        With `has_dynamic_rows`, the call's row shape replaces the planned one in `spec.shape`.
        """
        shape, dtype = tuple(spec.shape), spec.dtype
        planned_arguments = shape, spec.strides, dtype

        def get_arguments(runtime_args: RuntimeArgs) -> tuple[Any, ...]:
            if not has_dynamic_rows or runtime_args.rows == runtime_args.planned_rows:
                return planned_arguments
            call_shape = runtime_args.replace_rows(shape)
            return call_shape, compute_contiguous_strides(call_shape), dtype

        if INTERPRETING:  # the interpreter does not make the tensor's device current
            return lambda runtime_args: torch.empty_strided(
                *runtime_args[get_arguments][:2], dtype=dtype, device=self.device
            )
        empty_strided = get_strided_allocator(self.device.type)
        return lambda runtime_args: empty_strided(*runtime_args[get_arguments])


def get_current_index() -> Any:
    """Return the index of the driver's current device, or None if there is no driver."""
    try:
        return None if INTERPRETING else driver.active.get_current_device()
    except RuntimeError:
        return None


def get_device_index(tensor: Tensor) -> Any:
    """Return the driver's index of `tensor.device`. Raise if kernels cannot run on it."""
    if tensor.is_cuda and not INTERPRETING:
        return tensor.device.index
    current_index = get_current_index()  # a compile-only driver assigns CPU tensors to this device
    if not INTERPRETING and (current_index is None or (is_real_driver() and not tensor.is_meta)):
        raise ValueError(
            f"the 'triton' backend needs tensors on a GPU, got one on {tensor.device}; move it, "
            "use the 'auto' backend, or start Python with TRITON_INTERPRET=1"
        )
    return current_index


def run_on_device(index: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, called with device `index` as the current device."""
    # Triton's `set_current_device` would create a context on the device that it restores.
    with getattr(driver.active, "use_device", torch.cuda.device)(index):
        return function(*args)


@functools.cache
def get_device_info(device: torch.device, index: Any) -> DeviceInfo:
    """Return the properties of `device`, which must be current and have the driver's `index`."""
    if INTERPRETING:
        return DeviceInfo(device, "interpreter", DEFAULT_MULTIPROCESSORS, shared_bytes=65536)
    target = driver.active.get_current_target()
    properties = driver.active.utils.get_device_properties(index)
    return DeviceInfo(
        device,
        f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch),
        properties.get("multiprocessor_count", DEFAULT_MULTIPROCESSORS),
        properties["max_shared_mem"],
    )
