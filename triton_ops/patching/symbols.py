"""Symbols for functions and graph values, and the recorder that turns their uses into nodes."""

import enum
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from .branches import Decisions, UndecidedBranch
from .bytecode import get_current_instruction
from .graphs import get_name, unpack_values
from .guards import Guards
from .proxies import Proxy, Symbol, Untraceable, get_symbol
from .side_effects import ANY_ATTRIBUTE, find_assigned_names, find_names_assigned_by_hooks

NodeFactory = Callable[[], fx.Node]
# The attributes that a value's proxy has besides a tensor's methods. None of them can be None.
_VALUE_ATTRIBUTES = frozenset({
    "shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_nested",
    "requires_grad", "data", "T", "mT", "real", "imag", "eps", "tiny",
})  # fmt: skip
_CONSTANT_TYPES = (type(None), type(...), bool, int, float, str, torch.dtype, torch.memory_format)


def is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return type(value) in _CONSTANT_TYPES or issubclass(type(value), enum.Enum)


def get_package(function: Any) -> str:
    """Return the top-level package that defines `function`, whatever `functools.wraps` claims."""
    is_python = inspect.isfunction(function)
    name = function.__globals__.get("__name__") if is_python else function.__module__
    return (name or "").partition(".")[0]


class Function(Symbol):
    description = "a function"

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def to_bool(self) -> bool:
        return True


class Value(Symbol):
    """A value that only exists when the graph runs. `path` is set for a tensor of a module."""

    description = "a value"

    def __init__(
        self, recorder: "GraphRecorder", create_node: NodeFactory, path: str | None = None
    ) -> None:
        self.recorder, self.get_node, self.path = recorder, functools.cache(create_node), path

    def get_attribute(self, name: str) -> Any:
        if self.path and name in ("dtype", "shape"):
            return self.recorder.guards.add(f"{self.path}.{name}")
        if name in _VALUE_ATTRIBUTES:
            return self.recorder.record_call(getattr, Proxy(self), name)
        if name.startswith("_") or not inspect.isroutine(getattr(Tensor, name, None)):
            self.reject(f"reads .{name} of")
        return Proxy(_Method(self, name))

    def get_item(self, index: Any) -> Any:
        return self.recorder.record_call(operator.getitem, Proxy(self), index)

    def iterate(self, caller: types.FrameType) -> Iterator[Any]:
        """Support only `a, b = value`, where the bytecode of `caller` has the item count."""
        if (current := get_current_instruction(caller)).operation != "unpack":
            self.reject("iterates over")
        node, count = self.get_node(), current.argument
        items = Proxy(self)
        if get_name(node) != "chunk" or (*node.args[1:], *node.kwargs.values())[0] != count:
            items = self.recorder.record_call(unpack_values, items, count)
        return iter([items[index] for index in range(count)])

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.recorder.record_unknown_call(self.get_node(), args, kwargs)

    def apply_operator(self, function: Callable[..., Any], *operands: Any) -> Any:
        return self.recorder.record_call(function, *operands)

    def to_bool(self) -> bool:
        return self.recorder.record_branch(Proxy(self))

    def to_argument(self, is_read_only: bool) -> fx.Node:
        return self.get_node()


class OpaqueValue(Value):
    """An argument that is not a tensor. Its attributes could be None."""

    def get_attribute(self, name: str) -> Any:
        self.reject(f"reads .{name} of")


class _Method(Value):
    """A tensor's method, or an attribute of the same name, such as `finfo.max`."""

    def __init__(self, owner: Value, name: str) -> None:
        super().__init__(owner.recorder, self._read_attribute)
        self.owner, self.name = owner, name
        self.recorder.unused_attributes.add(self)

    def _read_attribute(self) -> fx.Node:
        if self.name not in ("max", "min", "type", "values", "indices"):  # others can be None
            self.reject(f"reads .{self.name} of")
        self.recorder.unused_attributes.discard(self)
        return self.recorder.add_node(getattr, Proxy(self.owner), self.name)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        self.recorder.unused_attributes.discard(self)
        return self.recorder.record_call(self.name, Proxy(self.owner), *args, **kwargs)


class GraphRecorder:
    """Builds the graph of one path through a function, given the branch outcomes `decisions`."""

    def __init__(self, guards: Guards, decisions: Decisions) -> None:
        self.graph, self.guards, self._decisions = fx.Graph(), guards, list(decisions)
        self.inlined_codes: list[types.CodeType] = []
        self.has_called_unknown_code = False
        self.unused_attributes: set[Value] = set()  # as left by `device.index is None`
        self.names_read_after_call: set[str] = set()  # data read after unknown code ran

    def create_argument(self, value: Any, is_read_only: bool = True) -> Any:
        """Return `value` with a node in place of each proxy."""
        if symbol := get_symbol(value):
            return symbol.to_argument(is_read_only)
        convert = functools.partial(self.create_argument, is_read_only=is_read_only)
        if type(value) in (list, dict) and not is_read_only:  # the graph would lose its changes
            raise Untraceable(f"passes a local {type(value).__name__} to a child")
        if type(value) in (tuple, list, torch.Size):
            return type(value)(map(convert, value))
        if type(value) is dict and is_constant(tuple(value)):
            return {key: convert(item) for key, item in value.items()}
        if type(value) is slice:
            return slice(convert(value.start), convert(value.stop), convert(value.step))
        if not is_constant(value):
            raise Untraceable(f"passes on an object of type {type(value).__name__}")
        return value

    def add_node(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        """`target` is a function, or the name of a method of `args[0]`."""
        op = "call_method" if isinstance(target, str) else "call_function"
        return self.graph.create_node(op, target, *self.create_argument((args, kwargs)))

    def wrap_node(self, node: fx.Node, path: str | None = None, cls: type[Value] = Value) -> Proxy:
        return Proxy(cls(self, lambda: node, path))

    def record_call(self, target: Any, /, *args: Any, **kwargs: Any) -> Proxy:
        return self.wrap_node(self.add_node(target, *args, **kwargs))

    def record_unknown_call(self, callee: fx.Node, args: Any, kwargs: dict[str, Any]) -> Proxy:
        args = self.create_argument(args, is_read_only=False)
        kwargs = {name: self.create_argument(v, is_read_only=False) for name, v in kwargs.items()}
        self.has_called_unknown_code = True
        return self.wrap_node(self.graph.call_method("__call__", (callee, *args), kwargs))

    def record_branch(self, condition: Proxy) -> bool:
        if not self._decisions:
            raise UndecidedBranch
        self.add_node(bool, condition)
        return self._decisions.pop(0)

    @functools.cached_property
    def _assigned_names(self) -> set[str]:
        return find_assigned_names(self.guards.module)

    @functools.cached_property
    def _names_assigned_by_hooks(self) -> set[str]:
        return find_names_assigned_by_hooks(self.guards.module)

    def record_read(self, name: str, is_data: bool) -> None:
        """Record a read of `name`, and reject it if an earlier call may have assigned it.

        Guards are checked before the graph runs, so they cannot see what a child assigns.
        """
        if not self.has_called_unknown_code:
            return
        names = {name, ANY_ATTRIBUTE} if is_data else {name}
        if names & self._assigned_names:
            raise Untraceable(f"reads {name} after a call that may assign to it")
        if is_data or name in self._names_assigned_by_hooks:
            self.names_read_after_call |= names
