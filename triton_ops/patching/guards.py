"""What a trace has assumed about a module, as expressions that are checked at each call."""

import functools
import itertools
import keyword
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

MISSING = object()
_FILE_NAME = "<triton_ops guard>"
# An exception means that an object on a guard's path is gone, or has another type.
_CHECK_TEMPLATE = """
def check_guards(self):
    try:
        return {}
    except Exception:
        return False
"""


@functools.cache
def _compile_expression(expression: str) -> Any:
    return compile(f"lambda self: {expression}", _FILE_NAME, "eval")


def _reuse_child_lookups(source: str) -> str:
    """Assign each child to a variable at its first use, since a module's attributes are slow."""
    variables: dict[str, str] = {}

    def substitute(match: re.Match[str]) -> str:
        if match[0] in variables:
            return variables[match[0]]
        variables[match[0]] = f"child{len(variables)}"
        return f"({variables[match[0]]} := {match[0]})"

    return re.sub(r"(?<![\w.'\"])self(?:\._modules\['\w+'\])+", substitute, source)


def get_attribute_path(path: str, name: str) -> str:
    """Return an expression for the attribute `name` of the expression `path`."""
    is_identifier = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"{path}.{name}" if is_identifier else f"getattr({path}, {name!r})"


class Guards:
    """A set of expressions in terms of `self`, each with the value that it had for `module`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._values: dict[str, Any] = {}
        self._globals: dict[str, Any] = {"MISSING": MISSING}
        self._variable_numbers = itertools.count()

    def bind(self, value: Any) -> str:
        """Return an expression for `value`, which is the same for every module of the class."""
        self._globals[name := f"object_{id(value)}"] = value
        return name

    def evaluate(self, expression: str) -> Any:
        return eval(_compile_expression(expression), self._globals)(self.module)

    def add(self, expression: str) -> Any:
        """Return the value of `expression`, which must then keep its type and value."""
        self._values[expression] = value = self.evaluate(expression)
        return value

    def add_call(self, function: Callable[..., Any], *expressions: str) -> Any:
        return self.add(f"{self.bind(function)}({', '.join(expressions)})")

    def compile_getter(self, expressions: Sequence[str]) -> Callable[[nn.Module], Any]:
        """Return a function of a module that returns the tuple of the `expressions`."""
        source = "".join(f"{expression}, " for expression in expressions)
        return eval(_compile_expression(f"({source})"), self._globals)

    def _format_check(self, expression: str, value: Any) -> str:
        """Return source that checks that `expression` still has the type and value of `value`.

        `==` alone would equate 1, 1.0, True and a tensor of ones, and also 0.0 and -0.0.
        """
        cls, variable = type(value), f"value{next(self._variable_numbers)}"
        has_type = f"type({variable} := {expression}) is {self.bind(cls)}"
        if cls in (torch.Size, str):  # no number or tensor equals one of these
            return f"({expression}) == {self.bind(value)}"
        if cls is float and not value:
            return f"{has_type} and repr({variable}) == {repr(value)!r}"
        if cls is tuple and not all(type(item) is str for item in value):
            items = [self._format_check(f"{variable}[{i}]", item) for i, item in enumerate(value)]
            return " and ".join([has_type, f"len({variable}) == {len(value)}", *items])
        if cls in (int, float, tuple) and value == value:  # NaN is compared by identity
            return f"{has_type} and {variable} == {self.bind(value)}"
        return f"({expression}) is {self.bind(value)}"

    def compile(self) -> Callable[[nn.Module], bool]:
        """Return one function that checks every guard, since it runs at each call."""
        checks = [self._format_check(*guard) for guard in self._values.items()]
        source = _reuse_child_lookups(" and ".join(checks) or "True")
        exec(compile(_CHECK_TEMPLATE.format(source), _FILE_NAME, "exec"), self._globals)
        return self._globals.pop("check_guards")
