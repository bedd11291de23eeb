"""Plans `linear_cross_entropy`: PyTorch's matmuls and the loss kernel, on chunks of rows.

A chunk's logits are replaced by their gradient, which is multiplied out at once. Gradients
accumulate in the compute dtype, so their accuracy does not depend on the number of chunks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.operator import Specs
from ...runtime.device import DeviceInfo
from ...runtime.launch import cdiv
from ...runtime.plans import Plan, Run
from ...runtime.precision import get_compute_dtype
from ...runtime.runtime_args import RuntimeArgs
from ...runtime.specs import TensorSpec
from . import reference
from .arguments import TRAINABLE_NAMES, LinearAttributes, LinearOperands, LinearSaved, Operands
from .plan import build_reduction_launch, build_rows_launch

CHUNK_ALIGNMENT = 16  # in rows, so that every chunk of a tensor has the alignment of the first


def _multiply(device_info: DeviceInfo, a: Tensor, b: Tensor, out: Tensor, adds: bool) -> None:
    """Write or add `a @ b` to `out`, which may be float32 for 16-bit factors."""
    if a.dtype == out.dtype:
        torch.addmm(out, a, b, beta=int(adds), out=out)
    elif not (a.is_cuda and device_info.arch.startswith("sm_") and device_info.has_tensor_cores):
        (out.add_ if adds else out.copy_)(torch.mm(a, b, out=a.new_empty(out.shape)))
    elif adds:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)


def _plan_chunks(
    device_info: DeviceInfo,
    operands: LinearOperands,
    attributes: LinearAttributes,
    names: Sequence[str],
    out_grad_shape: Sequence[int] | None = None,
) -> Run:
    """Return a function `(runtime_args, operands, out_grad)` of the losses and the gradients.

    It computes those of the operands `names`, in the compute dtype. `out_grad` is None for 1, or
    a contiguous tensor of `out_grad_shape` with one value, or one for each row.
    """
    x, n_rows, n_classes = operands.x, operands.target.numel(), len(operands.linear_weight)
    dtype, n_chunks = get_compute_dtype(x.dtype), max(cdiv(n_rows, attributes.chunk_size), 1)
    chunk_rows = CHUNK_ALIGNMENT * max(cdiv(n_rows, n_chunks * CHUNK_ALIGNMENT), 1)
    has_row_grads = bool(out_grad_shape)

    def build_launch(row_count: int) -> Any:
        logits = torch.empty(row_count, n_classes, dtype=x.dtype, device="meta")
        chunk = Operands(logits, vector := logits.new_empty(row_count), operands.weight)
        direction, grad = "both" if names else "forward", vector if has_row_grads else None
        launch = build_rows_launch(device_info, direction, chunk, attributes.loss, grad)
        logits_grad = "logits_grad" if names else None
        return launch.bind_pointers(*Operands._fields, "losses", "out_grad", logits_grad)

    starts = range(0, n_rows, chunk_rows)
    launches = {
        row_count: build_launch(row_count)
        for row_count in {min(chunk_rows, n_rows - i) for i in starts}
    }
    specs = [
        TensorSpec((n_rows,), dtype),
        TensorSpec((min(chunk_rows, n_rows), n_classes), x.dtype),
    ]
    specs += [TensorSpec(getattr(operands, name).shape, dtype) for name in names]
    allocators = [device_info.make_allocator(spec) for spec in specs]

    def get_chunk(tensor: Tensor, start: int) -> Tensor:
        return tensor if len(starts) == 1 else tensor[start : start + chunk_rows]

    def run(runtime_args: RuntimeArgs, operands: LinearOperands, out_grad: Any) -> list[Tensor]:
        x, linear_weight, target, linear_bias, weight = operands
        x, target = x.reshape(n_rows, x.shape[-1]), target.reshape(-1).contiguous()
        losses, buffer, *outputs = [allocate(runtime_args) for allocate in allocators]
        x_grad, weight_grad, bias_grad = map(
            dict(zip(names, outputs, strict=True)).get, TRAINABLE_NAMES
        )
        for start in starts:
            chunk, row_count = get_chunk(x, start), min(chunk_rows, n_rows - start)
            logits = buffer[:row_count] if start else buffer
            if linear_bias is None:
                torch.mm(chunk, linear_weight.T, out=logits)
            else:
                torch.addmm(linear_bias, chunk, linear_weight.T, out=logits)
            grad = get_chunk(out_grad.view(-1), start) if has_row_grads else out_grad
            pointers = get_chunk(target, start), weight, get_chunk(losses, start), grad
            launches[row_count].run(runtime_args, logits, *pointers, logits)
            if x_grad is not None:
                chunk_grad = get_chunk(x_grad.view(x.shape), start)
                _multiply(device_info, logits, linear_weight, chunk_grad, adds=False)
            if weight_grad is not None:
                _multiply(device_info, logits.T, chunk, weight_grad, adds=start > 0)
            if bias_grad is not None:
                (bias_grad.add_ if start else bias_grad.copy_)(logits.sum(0, dtype=dtype))
        return [losses, *(outputs if n_rows else [output.zero_() for output in outputs])]

    return run


def plan_forward(
    device_info: DeviceInfo, operands: LinearOperands, attributes: LinearAttributes, specs: Specs
) -> Plan:
    """Plan the loss and, if `specs` has auxiliary outputs, the `precomputed` gradients."""
    names = attributes.precomputed.split() if len(specs) > 1 else []
    run_chunks = _plan_chunks(device_info, operands, attributes, names)
    logits = torch.empty(0, len(operands.linear_weight), device="meta")  # for the class count
    loss_operands = Operands(logits, operands.target, operands.weight)
    reduction = build_reduction_launch(loss_operands, attributes.loss)
    reduction.bind_pointers("losses", "target", "weight", "out")
    allocate_loss = device_info.make_allocator(specs[0])

    def run(runtime_args: RuntimeArgs, *tensors: Any) -> list[Tensor]:
        operands = LinearOperands(*tensors)
        losses, *gradients = run_chunks(runtime_args, operands, None)
        if attributes.reduction == "none":
            return [losses.view(operands.target.shape).clone()]  # a result must not be a view
        loss = allocate_loss(runtime_args)
        reduction.run(runtime_args, losses, operands.target, operands.weight, loss)
        return [loss, *gradients]

    return Plan(run)


def plan_backward(
    device_info: DeviceInfo, grad: Tensor, saved: LinearSaved, attributes: Any, grad_specs: Any
) -> Plan:
    """Plan to scale the precomputed gradients or, if one is missing, to recompute the logits."""
    names = [name for name in TRAINABLE_NAMES if getattr(grad_specs, name)]
    allocators = [device_info.make_allocator(getattr(grad_specs, name)) for name in names]
    operands, run_chunks = LinearOperands(*saved[:5]), None
    if any(getattr(saved, f"{name}_grad") is None for name in names):
        run_chunks = _plan_chunks(device_info, operands, attributes, names, grad.shape)

    def run(runtime_args: RuntimeArgs, grad: Tensor, *tensors: Any) -> list[Tensor]:
        saved = LinearSaved(*tensors)
        factor = reference.compute_loss_grads(grad, saved.target, saved.weight, attributes.loss)
        if run_chunks:
            _, *gradients = run_chunks(
                runtime_args, LinearOperands(*saved[:5]), factor.contiguous()
            )
            return [gradient.to(saved.x.dtype) for gradient in gradients]
        return [
            torch.mul(getattr(saved, f"{name}_grad"), factor, out=allocate(runtime_args))
            for name, allocate in zip(names, allocators, strict=True)
        ]

    return Plan(run)
