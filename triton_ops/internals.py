"""Wrappers for the private PyTorch and Triton APIs that the package uses.

None has a fallback. An API that a release removes raises at import or on first use, and
`tests/project/test_internals.py` checks the behavior of each.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch, _pytree

below_autograd = torch._C._AutoDispatchBelowAutograd
without_torch_function = torch._C.DisableTorchFunctionSubclass
is_zero_tensor = Tensor._is_zerotensor
_is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_get_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_is_func_transform_active = torch._C._are_functorch_transforms_active
# PyTorch is removing the TorchScript tracer. A release without this public name cannot trace.
_is_jit_tracing: Callable[[], bool] = getattr(torch.jit, "is_tracing", lambda: False)

# In torch 2.11, `is_exporting()` returns this flag, but Dynamo replaces the call with True.
_EXPORTING_FLAG = "_is_exporting_flag"
_is_exporting: Callable[[], bool] = (
    (lambda: getattr(torch.compiler, _EXPORTING_FLAG))
    if hasattr(torch.compiler, _EXPORTING_FLAG)
    else torch.compiler.is_exporting
)

TRITON_INSTALLED = importlib.util.find_spec("triton") is not None
driver: Any = None
if TRITON_INSTALLED:
    import triton
    from triton.backends.driver import GPUDriver

    driver = triton.runtime.driver
# Triton fixes its mode when a kernel is defined, so this cannot change after import.
INTERPRETING: bool = TRITON_INSTALLED and triton.knobs.runtime.interpret


def is_transformed() -> bool:
    """Return whether a `torch.func` transform or a forward-mode AD level is active."""
    return _is_func_transform_active() or forward_ad._current_level >= 0


def is_batched(grads: Sequence[Tensor | None]) -> bool:
    """Return whether any of `grads` is batched, as with `is_grads_batched=True`."""
    if not is_dynamo_compiling():
        for grad in grads:
            if grad is not None and _is_legacy_batched(grad):
                return True
    return False


def is_traced() -> bool:
    """Return whether a tracer or dispatch mode is active, which would miss a direct launch."""
    return bool(
        is_dynamo_compiling()
        or _count_dispatch_modes()
        # Pre-dispatch modes are not on the stack above.
        or _python_dispatch._is_in_torch_dispatch_mode
        or _is_jit_tracing()
    )


def is_compiling() -> bool:
    """Return whether Dynamo is tracing for `torch.compile`, whose graph only runs as traced."""
    return is_dynamo_compiling() and not _is_exporting()


def get_version(tensor: Tensor) -> int:
    """Return how often `tensor` was modified in place, or 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def run_at_trace_time[Function](function: Function) -> Function:
    """Apply `torch.compiler.assume_constant_result`, without its one-second import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_jit_tracing() -> bool:
    return not is_dynamo_compiling() and _is_jit_tracing()


def get_view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that `tensor` is a view of, or None."""
    return tensor._base


def get_function_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without PyTorch's wrapper, which spends microseconds on functorch."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


def fp8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` in float32 with unit scales, the form that every fp8 GPU supports."""
    # The public `functional.scaled_mm` has no CPU kernel in torch 2.11.
    one = torch.ones((), dtype=torch.float32, device=a.device)
    return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)


def get_tensor_leaves(value: Any) -> list[Tensor]:
    """Return the tensors in the pytree `value`."""
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return `tree` with `function` applied to each tensor in its nested containers."""
    return _pytree.tree_map_only(Tensor, function, tree)


def register_serializable(cls: Any) -> None:
    """Register `cls` with `torch.load` and `torch.export.save`, under its public name."""
    cls.__module__ = "triton_ops"
    torch.serialization.add_safe_globals([cls])
    if issubclass(cls, tuple):
        _pytree._register_namedtuple(cls, serialized_type_name=f"triton_ops.{cls.__name__}")


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether calling `module` would run a hook, either its own or a global one."""
    nn_module = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or nn_module._global_forward_hooks
        or nn_module._global_forward_pre_hooks
        or nn_module._global_backward_hooks
        or nn_module._global_backward_pre_hooks
    )


def get_autocast_devices(op: str) -> frozenset[str]:
    """Return the device types on which autocast has a rule for `aten::{op}`."""
    return frozenset(
        key.lower()
        for key in ("CPU", "CUDA", "MPS", "XPU")
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", f"Autocast{key}")
    )


def get_strided_allocator(device_type: str) -> Callable[..., Tensor]:
    """Return Inductor's `empty_strided(shape, strides, dtype)` for the current device.

    It skips argument parsing and the dispatcher, and takes a quarter of `torch.empty`'s time.
    """
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}")


def as_constant(value: Any) -> Any:
    """Return the kernel argument `value` in a form that a compile hook can serialize as JSON."""
    return _wrap_as_string(value) if isinstance(value, triton.JITFunction) else value


@functools.cache
def _wrap_as_string(function: Any) -> Any:
    """Return the jit `function` as a `str` subclass, which Triton 3.6 needs to serialize it."""

    class NamedFunction(str, triton.JITFunction):
        __init__ = object.__init__

    wrapper = NamedFunction(f"{function.__name__}_{function.cache_key}")
    wrapper.__dict__ = function.__dict__
    return wrapper


def is_real_driver() -> bool:
    """Return False for a compile-only driver, which needs tensors instead of addresses."""
    return isinstance(driver.active, GPUDriver)


def make_direct_launcher(
    compiled: Any,
    grid_y: int,
    reorder: Callable[..., Any],
    get_non_pointers: Any,
    example_pointers: Sequence[Any],
) -> Callable[..., None]:
    """Return a function that launches `compiled` on the current device, with no cache lookup.

    `reorder` maps `pointers + runtime_args[get_non_pointers]` to the kernel's parameter order. The
    first non-pointer is the number of programs. `example_pointers` are those of one launch.
    """
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    device, get_stream = driver.active.get_current_device(), driver.active.get_current_stream
    knobs = triton.knobs.runtime
    # Triton's launcher queries the GPU driver for each tensor, but not for an integer address.
    takes_addresses = is_real_driver()
    takes_addresses &= not any(type(pointer) is tuple for pointer in example_pointers)

    def launch(runtime_args: Any, *pointers: Any) -> None:
        non_pointers, stream = runtime_args[get_non_pointers], get_stream(device)
        enter_hook, exit_hook = knobs.launch_enter_hook, knobs.launch_exit_hook
        # A hook is a chain of callbacks, usually empty, unless a user has replaced it.
        if getattr(enter_hook, "calls", enter_hook) or getattr(exit_hook, "calls", exit_hook):
            compiled[non_pointers[0], grid_y, 1](*reorder(pointers + non_pointers), stream=stream)
            return
        if takes_addresses:
            pointers = tuple([t if t is None else t.data_ptr() for t in pointers])
        launch_args = (non_pointers[0], grid_y, 1, stream, function, metadata, None, None, None)
        run(*(launch_args + reorder(pointers + non_pointers)))

    return launch


def get_forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks of `module` that run before or after its `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def find_nested_forward_hooks(module: torch.nn.Module) -> list[tuple[Callable[..., Any], type]]:
    """Return each forward hook of a descendant of `module`, with that descendant's class.

    A global hook is listed once, with the base class.
    """
    nn_module, hooks = torch.nn.modules.module, list[tuple[Callable[..., Any], type]]()
    if nn_module._global_forward_pre_hooks or nn_module._global_forward_hooks:
        groups = (nn_module._global_forward_pre_hooks, nn_module._global_forward_hooks)
        hooks += [(hook, torch.nn.Module) for group in groups for hook in group.values()]
    descendants: list[Any] = [*module._modules.values()]
    parent_ids = {id(module)}  # a child may have registered its parent
    for descendant in descendants:  # `modules()` takes several times as long
        if descendant is not None:
            attributes = descendant.__dict__
            if attributes["_forward_pre_hooks"] or attributes["_forward_hooks"]:
                hooks += [(hook, type(descendant)) for hook in get_forward_hooks(descendant)]
            if attributes["_modules"] and id(descendant) not in parent_ids:
                parent_ids.add(id(descendant))
                descendants += attributes["_modules"].values()
    return hooks


def find_checkpoint_pass() -> tuple[Any, Any] | None:
    """Return the frame of the non-reentrant checkpoint that receives saved tensors now, if any.

    The second item identifies the recomputation that is running, and is None in the forward pass.
    """
    if (hooks := _get_saved_tensors_hooks(False)) is None:
        return None
    pack_hook: Any = getattr(hooks[0], "__wrapped__", hooks[0])
    if getattr(pack_hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack_hook.__code__.co_freevars, pack_hook.__closure__, strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, None
    return cells["target_frame_ref"].cell_contents(), pack_hook


def _is_inside_checkpoint() -> bool:
    """Return whether a non-reentrant checkpoint's hooks are anywhere on the hook stack.

    Only the top of the stack is readable, so the entries are popped and then restored.
    """
    if (hooks := _get_saved_tensors_hooks(False)) is None:
        return False
    if find_checkpoint_pass():
        return True
    torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        return _is_inside_checkpoint()
    finally:
        torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def may_be_checkpointed() -> bool:
    """Return whether this may be the forward pass or recomputation of any kind of checkpoint."""
    return (
        _is_inside_checkpoint()
        or not torch._C._is_fwd_grad_enabled()  # as in the forward of an `autograd.Function`
        or torch._C._current_graph_task_id() != -1
    )


def make_wrapper_tensor[T: Tensor](cls: type[T], metadata: Tensor, device: torch.device) -> T:
    """Return an instance of `cls` with no data, and the shape, strides and dtype of `metadata`."""
    wrap: Any = Tensor._make_wrapper_subclass
    return wrap(cls, metadata.shape, strides=metadata.stride(), dtype=metadata.dtype, device=device)


def get_mutated_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that the ATen operator `op` writes to."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
