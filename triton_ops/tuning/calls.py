"""Records operator calls, and replays them on newly allocated tensors."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..backends import meta_planning_tokens
from ..dispatch.dispatcher import DISPATCHERS
from ..dispatch.gradients import get_first_tensor
from ..dispatch.operator import Operator
from ..dispatch.passes import BackwardPass, Pass, observers
from ..runtime.configs import ConfigChoice, TuningKey, choose_config, load_defaults
from ..runtime.device import DeviceInfo
from ..runtime.plans import Plan, clear_plan_caches
from ..runtime.runtime_args import RuntimeArgs
from ..runtime.specs import TensorSpec

ConfigFilter = Callable[[Any], bool]  # returns whether a config is valid for a call's shape


class TensorMetadata(NamedTuple):
    """The properties of a tensor that a plan depends on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int  # in elements, from a 16-byte boundary

    @classmethod
    def from_tensor(cls, x: Tensor) -> Self:
        return cls(tuple(x.shape), x.stride(), x.dtype, x.data_ptr() % 16 // x.itemsize)

    def make_tensor(self, device: torch.device, fill: bool) -> Tensor:
        """Return a tensor with this metadata, with random values if `fill` is set."""
        last_index = sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        size = self.offset + last_index + 1
        if not fill:
            storage = torch.empty(size, dtype=self.dtype, device=device)
        elif self.dtype.is_floating_point:
            # A nonzero mean, so that sums do not cancel down to their rounding error.
            storage = torch.empty(size, device=device).normal_(0.5).to(self.dtype)
        else:  # nonzero unless bool, since it may be a divisor
            min_value = 0 if self.dtype == torch.bool else 1
            storage = torch.randint(min_value, 5, (size,), device=device).to(self.dtype)
        return storage.as_strided(self.shape, self.strides, self.offset)


@dataclasses.dataclass(frozen=True)
class _SweepDeviceInfo(DeviceInfo):
    """Records config lookups. Returns `candidate` for `tuning_key` and defaults for other keys."""

    tuning_key: TuningKey | None = None  # None keeps the normal lookup for every key
    candidate: Any = None
    poison: bool = False  # whether to fill new buffers with a sentinel, to expose missed writes
    lookups: dict[TuningKey, ConfigFilter] = dataclasses.field(default_factory=dict)

    def get_config(self, tuning_key: TuningKey, fits: ConfigFilter = lambda config: True) -> Any:
        self.lookups[tuning_key] = fits
        if self.tuning_key is None:
            return super().get_config(tuning_key, fits)
        default = load_defaults()[tuning_key.kernel, tuning_key.default_key]
        return self.candidate if tuning_key == self.tuning_key else default

    def make_allocator(
        self, spec: TensorSpec, has_dynamic_rows: bool = True
    ) -> Callable[[RuntimeArgs], Tensor]:
        allocate = super().make_allocator(spec, has_dynamic_rows)
        sentinel = torch.nan if spec.dtype.is_floating_point else 99
        return (lambda args: allocate(args).fill_(sentinel)) if self.poison else allocate


class Call(NamedTuple):
    """A forward or backward pass of an operator, with the metadata to recreate its tensors."""

    operator_name: str
    operator_pass: Pass
    device_info: DeviceInfo
    tensor_metadata: tuple[TensorMetadata | None, ...]

    @property
    def operator(self) -> Operator:
        return DISPATCHERS[self.operator_name].operator

    @property
    def function_name(self) -> str:
        """The name of the public function, followed by "backward" for a backward pass."""
        name = self.operator.get_public_name(self.operator_pass.attributes)
        return f"{name} backward" if isinstance(self.operator_pass, BackwardPass) else name

    @property
    def n_bytes(self) -> int:
        """The total size of the inputs, which is roughly proportional to the run time."""
        return sum(math.prod(m.shape) * m.dtype.itemsize for m in self.tensor_metadata if m)

    def make_tensors(self, fill: bool = True) -> list[Any]:
        """Return new inputs, with None for absent ones. Without `fill` they are uninitialized."""
        tensors = [m and m.make_tensor(self.device_info.device, fill) for m in self.tensor_metadata]
        operator, operator_pass = self.operator, self.operator_pass
        if fill and isinstance(operator_pass, BackwardPass):
            _, saved, attributes, _ = operator_pass.get_arguments(operator, tensors)
            operator.fill_saved_stats(saved, attributes)
        return tensors

    def make_plan(
        self, tensors: Sequence[Any], tuning_key: TuningKey, candidate: Any, poison: bool = False
    ) -> Callable[..., Any]:
        """Return a function of `tensors` that runs this call with `candidate` for `tuning_key`."""
        device_info = _SweepDeviceInfo(
            **vars(self.device_info), tuning_key=tuning_key, candidate=candidate, poison=poison
        )
        return self.operator_pass.make_plan(self.operator, device_info, tensors).bind_planned_call()

    def list_tuning_keys(self) -> dict[TuningKey, ConfigFilter]:
        """Return each key that this call looks up, with the filter that its config must pass."""
        device_info = _SweepDeviceInfo(**vars(self.device_info))
        self.operator_pass.make_plan(self.operator, device_info, self.make_tensors(fill=False))
        return device_info.lookups

    def choose_configs(self) -> dict[TuningKey, ConfigChoice]:
        """Return the config that each tuning key of this call currently resolves to."""
        lookups = self.list_tuning_keys().items()
        return {key: choose_config(key, self.device_info.arch, fits) for key, fits in lookups}


CallCounter = collections.Counter[Call]


@contextmanager
def record_calls(
    launch: bool = True, meta_target: torch.device | None = None
) -> Iterator[CallCounter]:
    """Yield a counter of the calls that run kernels inside the block, in order of first use.

    One call represents its whole shape bucket. Without `launch`, nothing is compiled or run, and
    the outputs are uninitialized. Meta tensors are then recorded as being on `meta_target`.
    """
    calls = CallCounter()

    def make_recording_plan(
        operator: Operator, operator_pass: Pass, device_info: DeviceInfo, tensors: Sequence[Any]
    ) -> Plan:
        metadata = tuple(None if t is None else TensorMetadata.from_tensor(t) for t in tensors)
        target_info = dataclasses.replace(device_info, device=meta_target or device_info.device)
        call = Call(operator.name, operator_pass, target_info, metadata)
        if launch:
            plan = operator_pass.make_plan(operator, device_info, tensors)
        else:
            specs = operator_pass.infer_output_specs(operator, tensors)
            plan = Plan(lambda _, *inputs: [s.make_empty(get_first_tensor(inputs)) for s in specs])

        def count_and_run(*arguments: Any) -> Any:
            calls[call] += 1
            return plan.run(*arguments)

        return plan._replace(run=count_and_run)

    observers.append(make_recording_plan)
    meta_planning_tokens.extend([make_recording_plan] if meta_target else [])
    clear_plan_caches()  # a call with a cached plan would not be recorded
    try:
        yield calls
    finally:
        observers.remove(make_recording_plan)
        if meta_target:
            meta_planning_tokens.remove(make_recording_plan)
        clear_plan_caches()
