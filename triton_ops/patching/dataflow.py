"""Follows local variables through the bytecode of a method that need not be traceable."""

import functools
import itertools
import types

from .bytecode import get_instructions, is_augmented_assignment


@functools.cache
def find_argument_consumers(
    code: types.CodeType, key: int | str, allowed_attributes: frozenset[str]
) -> dict[str, bool] | None:
    """Map each `name` for which a method calls `self.name(argument)` to whether that is simple.

    A simple call is outside any branch, and is the method's only reference to `name`.

    `key` is the argument's position, counting `self`, or its keyword. The result is None if the
    method uses the argument in any other way than that, or than reading `allowed_attributes`.
    """
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    name = parameters[key] if isinstance(key, int) and key < code.co_argcount else key
    if name not in parameters[1:] or {name, parameters[0]} & set(code.co_cellvars):
        return None
    instructions = get_instructions(code)
    is_reflective = {"locals", "vars", "eval", "exec"} & set(code.co_names)
    rebinds_self = any(i[:2] == ("store_local", parameters[0]) for i in instructions)
    if is_reflective or rebinds_self or any(i.operation.isupper() for i in instructions):
        return None
    consumers, farthest_jump = {}, -1
    for index, (operation, argument, offset, _) in enumerate(instructions):
        if operation in ("jump", "jump_on_none"):
            farthest_jump = max(farthest_jump, argument)
        elif (operation, argument) == ("store_local", name) and farthest_jump <= offset:
            break  # every path to a later instruction has replaced the argument
        elif (operation, argument) == ("load_local", name):
            owner, method, load, use = (instructions[index + delta] for delta in (-2, -1, 0, 1))
            if use.operation == "load_attribute" and use.argument in allowed_attributes:
                continue
            expected = [("load_local", parameters[0]), ("load_attribute", method.argument)]
            is_call = [owner[:2], method[:2], use[:2]] == [*expected, ("call", 1)]
            if not is_call or method.is_jump_target or load.is_jump_target:
                return None
            n_references = sum(i.argument == method.argument for i in instructions)
            consumers[method.argument] = farthest_jump <= offset and n_references == 1
    return consumers


@functools.cache
def mutates_call_argument(code: types.CodeType) -> bool:
    """Return whether `code` passes a value to a call, and later changes that value in place.

    It follows assignments from one variable to another, and ignores jumps.
    """
    instructions = get_instructions(code)
    values: dict[str, object] = {}  # an identity for each variable's value
    passed_values, pending_values = set[object](), list[object]()
    for previous, (operation, argument, *_) in itertools.pairwise(instructions):
        loaded = values.get(previous.argument) if previous.operation == "load_local" else None
        if operation == "load_local":
            pending_values.append(values.setdefault(argument, object()))
        elif operation.startswith("call"):
            passed_values.update(pending_values)
        elif operation == "load_attribute":
            if argument.endswith("_") and not argument.endswith("__") and loaded in passed_values:
                return True
        elif operation == "store_local":
            if not is_augmented_assignment(previous):
                values[argument] = loaded or object()
            elif values.get(argument) in passed_values:
                return True
        if operation not in ("load_local", "load_constant"):
            pending_values.clear()
    return False
