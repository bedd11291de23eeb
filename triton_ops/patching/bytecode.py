"""Finds the operations in a function's bytecode that a proxy cannot intercept.

Every opcode of Python 3.12 to 3.15 is classified here. A function with any other opcode is not
traced, and a test fails on an interpreter that has one.
"""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple


def _expand_table(table: dict[str, str]) -> dict[str, str]:
    return {opname: key for key, opnames in table.items() for opname in opnames.split()}


# The reason that each of these opcodes stops a trace.
REJECTED_OPCODES = _expand_table({
    "assigns to an attribute": "STORE_ATTR",
    "deletes an attribute": "DELETE_ATTR",
    "assigns to a global": "STORE_GLOBAL DELETE_GLOBAL",
    "imports": "IMPORT_NAME IMPORT_FROM",
    "has a with or try block": """BEFORE_WITH LOAD_SPECIAL WITH_EXCEPT_START PUSH_EXC_INFO
        POP_EXCEPT CHECK_EXC_MATCH CHECK_EG_MATCH""",
    "matches a pattern": "MATCH_SEQUENCE MATCH_MAPPING MATCH_CLASS MATCH_KEYS GET_LEN",
    "defines a class": """LOAD_BUILD_CLASS LOAD_NAME STORE_NAME DELETE_NAME LOAD_LOCALS
        SETUP_ANNOTATIONS LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS""",
    "is asynchronous": "BEFORE_ASYNC_WITH END_ASYNC_FOR GET_AITER GET_ANEXT GET_AWAITABLE",
    "has a template string": "BUILD_INTERPOLATION BUILD_TEMPLATE",
    "has an internal opcode": "ENTER_EXECUTOR EXIT_INIT_CHECK INTERPRETER_EXIT TRACE_RECORD",
})  # fmt: skip
# The version-independent operations that each of these opcodes performs, in order.
NORMALIZED_OPCODES = _expand_table({
    "": "EXTENDED_ARG NOP NOT_TAKEN PUSH_NULL CACHE RESERVED",
    "load_local": "LOAD_FAST LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR",
    "load_local load_local": "LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW",
    "store_local": "STORE_FAST DELETE_FAST",
    "store_local load_local": "STORE_FAST_LOAD_FAST",
    "store_local store_local": "STORE_FAST_STORE_FAST",
    "store_cell": "STORE_DEREF DELETE_DEREF",
    "load_constant": "LOAD_CONST LOAD_COMMON_CONSTANT",
    "load_global": "LOAD_GLOBAL",
    "load_attribute": "LOAD_ATTR",
    "compare_identity": "IS_OP",
    "jump_on_none": "POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE",
    "jump": """POP_JUMP_IF_FALSE POP_JUMP_IF_TRUE JUMP_FORWARD JUMP_BACKWARD FOR_ITER SEND
        JUMP_BACKWARD_NO_INTERRUPT""",
    "call": "CALL",
    "call_with_keywords": "CALL_KW KW_NAMES",
    "binary_operator": "BINARY_OP",
    "unpack": "UNPACK_SEQUENCE",
    # These act on local objects, or call a special method, which a proxy implements or rejects.
    "other": """BINARY_SLICE BINARY_SUBSCR BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP
        BUILD_SET BUILD_SLICE BUILD_STRING BUILD_TUPLE CALL_FUNCTION_EX CALL_INTRINSIC_1
        CALL_INTRINSIC_2 CLEANUP_THROW COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY
        COPY_FREE_VARS DELETE_SUBSCR DICT_MERGE DICT_UPDATE END_FOR END_SEND FORMAT_SIMPLE
        FORMAT_VALUE FORMAT_WITH_SPEC GET_ITER GET_YIELD_FROM_ITER LIST_APPEND LIST_EXTEND
        LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_DEREF LOAD_SMALL_INT LOAD_SUPER_ATTR
        MAKE_CELL MAKE_FUNCTION MAP_ADD POP_ITER POP_TOP RAISE_VARARGS RERAISE RESUME RETURN_CONST
        RETURN_GENERATOR RETURN_VALUE SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE STORE_SLICE
        STORE_SUBSCR SWAP TO_BOOL UNARY_INVERT UNARY_NEGATIVE UNARY_NOT UNPACK_EX YIELD_VALUE""",
})  # fmt: skip
# Since Python 3.14, `tuple(generator)` first checks with `is` that `tuple` is the builtin.
_INLINED_BUILTINS = ("tuple", "list", "set", repr(all), repr(any))


class Instruction(NamedTuple):
    operation: str  # from `NORMALIZED_OPCODES`, or else the opcode's name
    argument: Any  # the `repr` of a constant, the symbol of an operator, or else `argval`
    offset: int
    is_jump_target: bool


@functools.cache
def get_instructions(code: types.CodeType) -> list[Instruction]:
    """Return the instructions of `code`, in a form that is the same on every Python version."""
    instructions, is_jump_target = [], False
    for raw in dis.get_instructions(code):
        operations = NORMALIZED_OPCODES.get(raw.opname, raw.opname).split()
        uses_repr = operations in (["load_constant"], ["binary_operator"])
        argument = raw.argrepr if uses_repr else raw.argval
        arguments = argument if len(operations) == 2 else (argument,)
        is_jump_target |= raw.is_jump_target
        for operation, argument in zip(operations, arguments, strict=False):
            instructions.append(Instruction(operation, argument, raw.offset, is_jump_target))
            is_jump_target = False
    return instructions


def get_current_instruction(frame: types.FrameType) -> Instruction:
    return next(i for i in get_instructions(frame.f_code) if i.offset == frame.f_lasti)


def is_augmented_assignment(instruction: Instruction) -> bool:
    return instruction.operation == "binary_operator" and instruction.argument.endswith("=")


def walk_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code`, and that of each function and generator expression that is nested in it."""
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from walk_code(constant)


def get_referenced_values(function: types.FunctionType) -> Iterator[Any]:
    """Yield the defaults of `function`, the values in its closure and the globals that it names."""
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            yield cell.cell_contents
    for code in walk_code(function.__code__):
        yield from map(function.__globals__.get, code.co_names)


def _get_identity_operand(instructions: list[Instruction], index: int) -> str | None:
    """Return the `repr` of the right operand of the `is` at `index`, if that is a constant."""
    operand, comparison = instructions[index - 1 : index + 1]
    is_constant = operand.operation == "load_constant" and not comparison.is_jump_target
    return operand.argument if is_constant else None


@functools.cache
def find_untraceable_operation(code: types.CodeType) -> str | None:
    """Return why `code` cannot run on proxies, as words that follow "its forward", or None."""
    for nested_code in walk_code(code):
        instructions = get_instructions(nested_code)
        for index, (operation, argument, *_) in enumerate(instructions):
            if operation.isupper():
                return REJECTED_OPCODES.get(operation, f"has the unknown opcode {operation}")
            if operation == "store_cell" and argument in nested_code.co_freevars:
                return "assigns to a nonlocal"
            if operation == "compare_identity":
                operand = _get_identity_operand(instructions, index)
                if operand != "None" and operand not in _INLINED_BUILTINS:
                    return "compares with `is`"
    return None


def _find_none_operands(instructions: list[Instruction]) -> Iterator[Instruction | None]:
    """Yield the instruction that loads each value compared with None, or None if several can."""
    for index, instruction in enumerate(instructions):
        if instruction.operation == "compare_identity":
            if _get_identity_operand(instructions, index) == "None":
                yield None if instructions[index - 1].is_jump_target else instructions[index - 2]
        elif instruction.operation == "jump_on_none":
            yield None if instruction.is_jump_target else instructions[index - 1]


@functools.cache
def compares_result_with_none(code: types.CodeType, has_known_arguments: bool) -> bool:
    """Return whether `code` may apply `is None` to a call's result, whose proxy is never None.

    An attribute is known. With `has_known_arguments`, so is an argument that is never reassigned.
    """
    for nested_code in walk_code(code):
        instructions = get_instructions(nested_code)
        assigned = {i.argument for i in instructions if i.operation == "store_local"}
        for operand in _find_none_operands(instructions):
            if operand is None:
                return True
            is_argument = operand.operation == "load_local" and operand.argument not in assigned
            is_known = is_argument and has_known_arguments and nested_code is code
            if operand.operation != "load_attribute" and not is_known:
                return True
    return False
