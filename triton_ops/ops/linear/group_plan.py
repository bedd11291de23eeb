"""Plans the layers of a group: one launch for small M, and otherwise the plan of each layer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...epilogue.plan import Epilogue
from ...runtime.device import DeviceInfo
from ...runtime.plans import Plan
from ...runtime.runtime_args import RuntimeArgs
from ...runtime.specs import TensorSpec
from . import kernel_plan
from .arguments import E4M3, Attributes, GroupOperands, get_input_quant_spec, split_layers
from .kernel_plan import LinearCall
from .plan import plan_forward
from .weight_plan import view_as_bytes


def plan_group(
    device_info: DeviceInfo,
    operands: GroupOperands,
    attributes: Attributes,
    specs: Sequence[TensorSpec],
) -> Plan:
    """Return a plan that takes the `operands` and returns a tensor for each of `specs`."""
    calls = [LinearCall(device_info, layer, attributes) for layer in split_layers(operands)]
    needs_preprocessing = get_input_quant_spec(calls[0].operands, attributes) is not None
    config = None if needs_preprocessing else kernel_plan.choose_small_m_config(calls[0])
    if config is None or not kernel_plan.can_share_launch(calls):
        runs = [plan_forward(*call, spec).run for call, spec in zip(calls, specs, strict=True)]

        def run_each(runtime_args: RuntimeArgs, *tensors: Any) -> list[Tensor]:
            layers = zip(runs, split_layers(tensors), strict=True)
            return [run(runtime_args, *layer)[0] for run, layer in layers]

        return Plan(run_each, supports_dynamic_rows=True)

    launch = kernel_plan.build_small_m_launch(calls[0], config, Epilogue(), calls[1:])
    launch.bind_pointers(*("out", "second_out", "third_out")[: len(specs)], *operands._fields)
    allocators = [device_info.make_allocator(spec) for spec in specs]
    needs_bytes = operands.weight.dtype == E4M3 and not device_info.supports_fp8_cast

    def run(runtime_args: RuntimeArgs, *tensors: Any) -> list[Tensor]:
        results = [allocate(runtime_args) for allocate in allocators]
        inputs = [view_as_bytes(device_info, t) for t in tensors] if needs_bytes else tensors
        launch.run(runtime_args, *results, *inputs)
        return results

    return Plan(run, supports_dynamic_rows=True)
