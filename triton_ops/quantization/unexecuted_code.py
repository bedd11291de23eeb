"""Finds uses of a value in code that calibration did not execute, such as an untaken branch.

Library code is exempt. There, an untaken branch that uses a producer's output passes it to a
module, which calibration sees was never called.
"""

import collections
import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ..patching.bytecode import walk_code
from ..patching.side_effects import is_library

_SETUP_METHODS = ("__init__", "__repr__", "extra_repr", "reset_parameters", "_init_weights")
_METADATA_ATTRIBUTES = frozenset({"device", "dim", "dtype", "ndim", "shape", "size"})
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_NO_FALLTHROUGH = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


@functools.cache
def _get_instructions(code: types.CodeType) -> dict[int, dis.Instruction]:
    return {instruction.offset: instruction for instruction in dis.get_instructions(code)}


def _get_variables(instruction: dis.Instruction) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the variables that `instruction` stores, and those that it then loads."""
    opname, argument = instruction.opname, instruction.argval
    if "_FAST" not in opname and "_DEREF" not in opname:
        return (), ()
    names = argument if isinstance(argument, tuple) else (argument,)
    if opname == "STORE_FAST_LOAD_FAST":
        return names[:1], names[1:]
    return ((), names) if opname.startswith("LOAD_") else (names, ())


@functools.cache
def _get_successors(code: types.CodeType) -> dict[int, dis.Instruction]:
    """Return the instruction that follows each offset."""
    instructions = _get_instructions(code)
    return dict(zip(instructions, list(instructions.values())[1:], strict=False))


def _get_branch_target(code: types.CodeType, offset: int, is_jump: bool) -> int:
    branch = _get_instructions(code)[offset]
    return branch.argval if is_jump else _get_successors(code)[offset].offset


def _walk_instructions(
    code: types.CodeType, start: int, variable: str | None = None
) -> Iterator[dis.Instruction]:
    """Yield each instruction that may run from the offset `start` until `variable` is stored."""
    pending, visited = [start], set()
    while pending:
        instruction = _get_instructions(code)[offset := pending.pop()]
        if offset in visited or variable in _get_variables(instruction)[0]:
            continue
        visited.add(offset)
        yield instruction
        if instruction.opcode in _JUMPS:
            pending.append(instruction.argval)
        successor = _get_successors(code).get(offset)
        if successor and not instruction.opname.startswith(_NO_FALLTHROUGH):
            pending.append(successor.offset)


def _find_reachable_loads(code: types.CodeType, start: int, variable: str) -> Iterator[int]:
    """Yield the offsets that may load the value that `variable` has at the offset `start`."""
    for instruction in _walk_instructions(code, start, variable):
        loaded = _get_variables(instruction)[1]
        successor = _get_successors(code).get(instruction.offset)
        attribute = successor.argval if successor and successor.opname == "LOAD_ATTR" else None
        if variable in (loaded[:-1] if attribute in _METADATA_ATTRIBUTES else loaded):
            yield instruction.offset


def _get_method_code(cls: type) -> list[types.CodeType]:
    """Return the code of the methods and properties that user code defines for `cls`."""
    bases = [base for base in cls.__mro__ if not is_library(base.__module__)]
    members = [m for base in bases for name, m in vars(base).items() if name not in _SETUP_METHODS]
    methods = [inspect.unwrap(getattr(member, "fget", member)) for member in members]
    return [code for m in filter(inspect.isfunction, methods) for code in walk_code(m.__code__)]


class Coverage:
    """Records the executed instructions of user code, and the producers of the values they load."""

    def __init__(self, get_producers: Callable[[Any], set[nn.Module]]) -> None:
        self._get_producers = get_producers
        self._executed: dict[types.CodeType, set[int]] = {}
        self._last_instruction: dict[types.CodeType, dis.Instruction] = {}
        # Whether each conditional jump has jumped, fallen through or both, by code and offset.
        self._outcomes: dict[types.CodeType, dict[int, set[bool]]] = collections.defaultdict(dict)
        # The producers of a variable's value at a load or a branch, by code, offset and variable.
        self._loads: dict[Any, set[nn.Module]] = collections.defaultdict(set)
        self._branches: dict[Any, set[nn.Module]] = collections.defaultdict(set)

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        monitoring, events = sys.monitoring, sys.monitoring.events
        tool = next((i for i in (4, 3, 5, 2, 1, 0) if monitoring.get_tool(i) is None), None)
        if tool is None:
            raise RuntimeError("calibration needs a sys.monitoring tool ID, and all are in use")

        def start_function(code: types.CodeType, offset: int) -> None:
            if not is_library(sys._getframe(1).f_globals.get("__name__")):
                self._executed.setdefault(code, set())
                monitoring.set_local_events(tool, code, events.INSTRUCTION)
                instrumented.append(code)

        instrumented: list[types.CodeType] = []
        monitoring.use_tool_id(tool, "triton_ops")
        try:
            monitoring.register_callback(tool, events.PY_START, start_function)
            monitoring.register_callback(tool, events.INSTRUCTION, self._record_instruction)
            monitoring.set_events(tool, events.PY_START)
            yield
        finally:
            monitoring.set_events(tool, 0)
            for code in instrumented:
                monitoring.set_local_events(tool, code, 0)
            for event in (events.PY_START, events.INSTRUCTION):
                monitoring.register_callback(tool, event, None)
            monitoring.free_tool_id(tool)

    def _record_instruction(self, code: types.CodeType, offset: int) -> None:
        self._executed[code].add(offset)
        instruction = _get_instructions(code)[offset]
        previous, self._last_instruction[code] = self._last_instruction.get(code), instruction
        if previous and previous.opname.startswith("POP_JUMP"):
            self._outcomes[code].setdefault(previous.offset, set()).add(offset == previous.argval)
        is_branch = instruction.opname.startswith(("POP_JUMP", "FOR_ITER"))
        loaded = _get_variables(instruction)[1]
        if is_branch or loaded:
            for variable, value in sys._getframe(1).f_locals.items():
                if (is_branch or variable in loaded) and (producers := self._get_producers(value)):
                    records = self._branches if is_branch else self._loads
                    records[code, offset, variable] |= producers

    def find_exposed_producers(self) -> set[nn.Module]:
        """Return the producers whose output an untaken branch would pass to another instruction."""
        return {
            producer
            for (code, start, variable), producers in self._branches.items()
            if not self._is_entered_loop(code, start)
            for offset in _find_reachable_loads(code, start, variable)
            for producer in producers - self._loads.get((code, offset, variable), set())
        }

    def _is_entered_loop(self, code: types.CodeType, offset: int) -> bool:
        is_loop = _get_instructions(code)[offset].opname == "FOR_ITER"
        return is_loop and _get_successors(code)[offset].offset in self._executed[code]

    def find_unexecuted_attributes(self, cls: type) -> set[str]:
        """Return the attributes that the methods of `cls` load in instructions that never ran."""
        return {
            instruction.argval
            for code in _get_method_code(cls)
            for offset, instruction in _get_instructions(code).items()
            if instruction.opname == "LOAD_ATTR" and offset not in self._executed.get(code, ())
        }

    def has_untaken_branch(self, cls: type) -> bool:
        """Return whether a method of `cls` that ran has an untaken branch that can return."""
        return any(
            instruction.opname.startswith("RETURN_")
            for code in _get_method_code(cls)
            for offset, outcomes in self._outcomes[code].items()
            for is_jump in {False, True} - outcomes
            for instruction in _walk_instructions(code, _get_branch_target(code, offset, is_jump))
        )
