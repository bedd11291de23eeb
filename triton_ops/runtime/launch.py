"""Kernel launches, with every argument except the tensors bound in advance."""

import functools
import threading
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy

from ..internals import INTERPRETING, as_constant, driver, make_direct_launcher
from .runtime_args import RuntimeArgs

# The interpreter stores the running program's state in globals.
_interpreter_lock = threading.Lock()
_POINTER_SUFFIXES = ("_ptr", "_ptrs")


class Launch:
    """A kernel with its non-pointer arguments bound.

    After `launch = Launch(kernel, get_sizes, num_warps, **constants).bind_pointers("x", "out")`,
    `launch.run(runtime_args, x, out)` passes the tensors as `x_ptr` and `out_ptr`, and None for the
    other pointers. `get_sizes(runtime_args)` returns `n_programs` first, then each argument that
    varies between calls. The kernel must list such integers in `do_not_specialize`.

    The first run compiles through `kernel[grid]`, and later runs skip its cache lookup. So every
    run must have the same dtypes, alignment and device, which the plan cache key ensures.
    """

    def __init__(
        self,
        kernel: Any,
        get_sizes: Callable[[RuntimeArgs], dict[str, Any]],
        num_warps: int,
        max_registers: int | None = None,
        grid_y: int = 1,
        **constants: Any,
    ) -> None:
        self.kernel, self.get_sizes, self.constants = kernel, get_sizes, constants
        # Triton 3.9 announces that multiply-add fusion will no longer be the default.
        self.options = {"num_warps": num_warps, "enable_fp_fusion": True}
        self.max_registers, self.grid_y = max_registers, grid_y
        self.run: Callable[..., None] = self._interpret if INTERPRETING else self._compile

    def bind_pointers(self, *names: str | None) -> "Launch":
        """Name the pointer parameter of each tensor of `run`. None skips a tensor."""
        parameters = self.kernel.arg_names
        pointers = [n.rpartition("_")[0] for n in parameters if n.endswith(_POINTER_SUFFIXES)]
        for name in filter(None, names):
            if name not in pointers or names.count(name) > 1:
                raise ValueError(
                    f"names must be distinct pointers of {self.kernel.__name__}, which has "
                    f"{pointers}, got {name!r} in {names}"
                )
        self._pointer_names = names
        return self

    def _bind(self, runtime_args: RuntimeArgs) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Return the getter from `_make_argument_getter`, and its `(*constants, None)`."""
        parameters, size_names = tuple(self.kernel.arg_names), tuple(runtime_args[self.get_sizes])
        reorder, constant_names = _make_argument_getter(parameters, self._pointer_names, size_names)
        return reorder, (*[self.constants[name] for name in constant_names], None)

    def _compile(self, runtime_args: RuntimeArgs, *pointers: Any) -> None:
        from triton import OutOfResources  # this module must import without Triton

        if self.max_registers and driver.active.get_current_target().backend == "cuda":
            self.options["maxnreg"] = self.max_registers
        (reorder, constants), get_sizes = self._bind(runtime_args), self.get_sizes
        constants = tuple(map(as_constant, constants))

        def get_non_pointers(runtime_args: RuntimeArgs) -> tuple[Any, ...]:
            return (*get_sizes(runtime_args).values(), *constants)

        non_pointers = runtime_args[get_non_pointers]
        grid = non_pointers[0], self.grid_y
        try:
            compiled = self.kernel[grid](*reorder(pointers + non_pointers), **self.options)
        except OutOfResources:
            # A plan can only estimate the compiler's shared memory use, so retry with fewer
            # pipeline stages. That does not affect the results.
            if self.constants.get("N_STAGES", 1) == 1:
                raise
            self.constants["N_STAGES"] -= 1
            self._compile(runtime_args, *pointers)
        else:
            self.run = make_direct_launcher(compiled, grid[1], reorder, get_non_pointers, pointers)

    def _interpret(self, runtime_args: RuntimeArgs, *pointers: Any) -> None:
        reorder, constants = self._bind(runtime_args)
        sizes = tuple(runtime_args[self.get_sizes].values())
        # Kernels overflow to infinity intentionally, as in exp2 of a large value.
        with _interpreter_lock, numpy.errstate(all="ignore"):
            self.kernel[sizes[0], self.grid_y](*reorder(pointers + sizes + constants))


@functools.cache
def _make_argument_getter(
    parameters: tuple[str, ...], pointer_names: tuple[str | None, ...], size_names: tuple[str, ...]
) -> tuple[Any, list[str]]:
    """Return a getter of the kernel's arguments, and the names of the constants that it needs.

    The getter maps `(*pointers, *sizes, *constants, None)` to the order of `parameters`.
    """
    non_pointers = [name for name in parameters if not name.endswith(_POINTER_SUFFIXES)]
    constant_names = [name for name in non_pointers if name not in size_names]
    indices = {name: i for i, name in enumerate((*size_names, *constant_names), len(pointer_names))}
    for index, name in enumerate(pointer_names):
        indices |= {f"{name}_ptr": index, f"{name}_ptrs": index}
    return itemgetter(*[indices.get(name, -1) for name in parameters]), constant_names


def cdiv(numerator: int, denominator: int) -> int:
    """Divide, rounding up. `triton.cdiv` takes microseconds when called from Python."""
    return -(-numerator // denominator)
