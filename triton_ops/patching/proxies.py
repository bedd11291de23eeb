"""The objects that a traced function sees in place of its arguments, attributes and globals.

A `Proxy` has no attribute of its own, and passes every operation to its `Symbol`. A symbol rejects
each operation that it does not implement exactly, which stops the trace.
"""

import inspect
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .bytecode import get_current_instruction, is_augmented_assignment
from .graphs import IN_PLACE_OPERATORS

_BINARY_OPERATORS = (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor",
    "lshift", "rshift",
)  # fmt: skip
_OTHER_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "invert", "abs")


class Untraceable(Exception):
    """Stops a trace. `explain` prints its message after the words "its forward"."""


class Symbol:
    """The traced value behind a proxy. This base class rejects every operation."""

    description = "an object"

    def reject(self, verb: str) -> NoReturn:
        raise Untraceable(f"{verb} {self.description}")

    def get_attribute(self, name: str) -> Any:
        self.reject(f"reads .{name} of")

    def get_item(self, index: Any) -> Any:
        self.reject("indexes")

    def get_length(self) -> int:
        self.reject("takes the length of")

    def iterate(self, caller: types.FrameType) -> Iterator[Any]:
        self.reject("iterates over")

    def call(self, *args: Any, **kwargs: Any) -> Any:
        self.reject("calls")

    def apply_operator(self, function: Callable[..., Any], *operands: Any) -> Any:
        self.reject(f"applies the operator {function.__name__.strip('_')} to")

    def to_bool(self) -> bool:
        self.reject("tests the truth of")

    def to_argument(self, is_read_only: bool) -> Any:
        """Return its form in a node's arguments. `is_read_only`: the call cannot mutate it."""
        self.reject("passes on")


class Proxy:
    __slots__ = ("symbol",)

    def __init__(self, symbol: Symbol) -> None:
        self.symbol = symbol

    def __getattribute__(self, name: str) -> Any:
        return get_symbol(self).get_attribute(name)

    def __getitem__(self, index: Any) -> Any:
        return get_symbol(self).get_item(index)

    def __len__(self) -> int:
        return get_symbol(self).get_length()

    def __iter__(self) -> Iterator[Any]:
        frame: Any = inspect.currentframe()
        return get_symbol(self).iterate(frame.f_back)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return get_symbol(self).call(*args, **kwargs)

    def __bool__(self) -> bool:
        return get_symbol(self).to_bool()

    def __contains__(self, item: Any) -> bool:
        return get_symbol(self).reject("applies `in` to")

    def __hash__(self) -> int:
        return get_symbol(self).reject("hashes")

    def __repr__(self) -> str:
        return get_symbol(self).reject("formats")


def get_symbol(value: Any) -> Any:
    """Return the symbol of a proxy, or None. `isinstance` would read the proxy's `__class__`."""
    return object.__getattribute__(value, "symbol") if type(value) is Proxy else None


def _hide_from_codegen(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wrap the operator `function`, so that fx emits a call. fx would otherwise emit `a += b`,
    which rebinds `a` if it is a number, or `-2 ** b`.
    """

    def apply_operator(left: Any, right: Any) -> Any:
        return function(left, right)

    apply_operator.__name__ = function.__name__
    return apply_operator


def _define_operator(name: str, function: Callable[..., Any], is_reflected: bool = False) -> None:
    def apply_operator(self: Proxy, *args: Any) -> Any:
        operands = (*args, self) if is_reflected else (self, *args)
        if type(operands[0]) is list:  # Python tries the reflected method before `list.__iadd__`
            frame: Any = inspect.currentframe()
            if is_augmented_assignment(get_current_instruction(frame.f_back)):
                get_symbol(self).reject("changes a list in place with")
        return get_symbol(self).apply_operator(function, *operands)

    setattr(Proxy, f"__{name}__", apply_operator)


for _name in (*_BINARY_OPERATORS, *_OTHER_OPERATORS):
    _define_operator(_name, getattr(operator, f"__{_name}__"))
for _name in _BINARY_OPERATORS:
    _function = getattr(operator, f"__{_name}__")
    _function = _hide_from_codegen(_function) if _name == "pow" else _function
    _define_operator(f"r{_name}", _function, is_reflected=True)
for _name in IN_PLACE_OPERATORS:
    _define_operator(_name, _hide_from_codegen(getattr(operator, _name)))
