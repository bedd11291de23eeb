"""Records a module's `forward` as a graph, in which each call of a child is one node.

The function runs on proxies for its arguments, for `self` and for its globals. So its source is
not needed, and everything that it reads becomes a guard.
"""

import builtins
import collections
import functools
import inspect
import numbers
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from .branches import Decisions, UndecidedBranch, join_branches
from .bytecode import compares_result_with_none, find_untraceable_operation
from .graphs import can_be_none
from .guards import MISSING, Guards, get_attribute_path
from .proxies import Proxy, Symbol, Untraceable, get_symbol
from .side_effects import TRUSTED_PACKAGES, has_hook_that_assigns
from .symbols import (
    Function,
    GraphRecorder,
    NodeFactory,
    OpaqueValue,
    Value,
    get_package,
    is_constant,
)

TENSOR, OTHER = "tensor", "other"  # an argument is one of these, or None, True or False
_FUNCTION_TYPES = (types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_PURE_BUILTINS = (abs, enumerate, float, int, len, max, min, range, sum, tuple, zip)
_MUTABLE_CONTAINERS = (list, dict, set, collections.deque)
_SEQUENCE_METHODS = ("__iter__", "__len__", "__getitem__")


class Signature(NamedTuple):
    argument_types: tuple[Any, ...] = (TENSOR,)  # positional arguments, then keywords
    keywords: tuple[str, ...] = ()


def _has_buffers(parametrization: nn.Module) -> bool:
    """Return whether `parametrization` has buffers.

    Evaluating it may then update them, as in spectral norm, so no guard may evaluate it.
    """
    return next(parametrization.buffers(), None) is not None


def _inherits_sequence_methods(cls: type, *bases: type) -> bool:
    methods = [getattr(cls, name, None) for name in _SEQUENCE_METHODS]
    return any(methods == [getattr(base, name) for name in _SEQUENCE_METHODS] for base in bases)


def _has_state(function: Any) -> bool:
    """Return whether `function` is a bound method, or a closure that could hold a whole model."""
    if getattr(function, "__closure__", None) and inspect.isfunction(function):
        is_library_function = get_package(function) in ("torch", "transformers")
        return not is_library_function and function.__code__.co_freevars != ("__class__",)
    return not isinstance(getattr(function, "__self__", None), (types.NoneType, types.ModuleType))


def unwrap_forward(function: Any) -> tuple[Any, set[str]]:
    """Return `function` without transformers' wrappers, and the keywords that they would rename.

    Of the checkpointing wrappers of a layer's class and its subclasses, only the outermost acts.
    """
    deprecated_keywords = set()
    while inspect.isfunction(function) and get_package(function) == "transformers":
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if function.__code__.co_name == "forward_with_checkpointing":
            function = cells["forward"].cell_contents
        elif function.__code__.co_qualname.startswith("deprecate_kwarg."):
            function = cells["func"].cell_contents
            deprecated_keywords.add(cells["old_name"].cell_contents)
        else:
            break
    return function, deprecated_keywords


def unwrap_kernel_routing(forward: Any) -> Any:
    """Return `forward` without the pass-through wrapper of the `kernels` package."""
    is_wrapper = inspect.isfunction(forward) and get_package(forward) == "kernels"
    if is_wrapper and forward.__code__.co_qualname.startswith("use_kernelized_func."):
        return forward.__wrapped__
    return forward


def _get_attribute(value: Any, name: str, *default: Any) -> Any:
    if default and isinstance(get_symbol(value), Value):  # it need not be a tensor
        raise Untraceable("tests whether a value has an attribute")
    return getattr(value, name, *default)


def _has_attribute(value: Any, name: str) -> bool:
    return _get_attribute(value, name, absent := object()) is not absent


_BUILTIN_REPLACEMENTS: dict[Any, Any] = {getattr: _get_attribute, hasattr: _has_attribute}


def _call_unchunked(forward: Any, chunk_size: int, axis: int, *inputs: Any) -> Any:
    if chunk_size > 0:
        raise Untraceable("runs in chunks")
    return forward(*inputs)


def _resolve_classes(classes: Any) -> Any:
    if type(classes) is tuple:
        return tuple(map(_resolve_classes, classes))
    return symbol.value if (symbol := get_symbol(classes)) else classes


class Tracer(GraphRecorder):
    """Runs Python functions on proxies for their arguments, attributes and globals."""

    def create_proxy(self, path: str, create_node: NodeFactory | None = None) -> Any:
        """Return a proxy for the expression `path`, or its value if that is a constant.

        `create_node` reads the value in the graph, if it is reachable from the module.
        """
        guards = self.guards
        value = guards.evaluate(path)
        if is_constant(value) or type(value) is torch.Size:
            return guards.add(path)
        if isinstance(value, Tensor) and create_node:
            guards.add(f"{path} is None")  # the graph reads it, so it may become any other value
            (node := create_node()).meta["path"] = path
            return self.wrap_node(node, path)
        if isinstance(value, _FUNCTION_TYPES) and _has_state(value):
            guards.add_call(_has_state, path)
            raise Untraceable(f"calls {value.__name__}, which is a closure or a bound method")
        if isinstance(value, (*_FUNCTION_TYPES, type, types.ModuleType)):
            return self._create_global_proxy(guards.add(path))
        guards.add(f"type({path})")
        if isinstance(value, (numbers.Number, torch.device)) and create_node:
            return self.wrap_node(create_node())
        if type(value) is functools.partial:
            args = self.create_proxy(f"{path}.args")
            names = guards.add(f"tuple({path}.keywords)")
            kwargs = {name: self.create_proxy(f"{path}.keywords[{name!r}]") for name in names}
            function = self.create_proxy(f"{path}.func")
            return Proxy(Function(lambda *rest, **extra: function(*args, *rest, **kwargs | extra)))
        return Proxy(Object(self, path, create_node))

    def _create_global_proxy(self, value: Any) -> Any:
        """Return a proxy for `value`, a function, class or Python module guarded by identity."""
        if value in _PURE_BUILTINS or getattr(value, "__module__", None) == "math":
            return value
        if not isinstance(value, _FUNCTION_TYPES) and value is not torch.finfo:
            return Proxy(Object(self, self.guards.bind(value), None))
        package, name = get_package(value), value.__name__
        if value in _BUILTIN_REPLACEMENTS:
            return Proxy(Function(_BUILTIN_REPLACEMENTS[value]))
        if value is isinstance:
            return Proxy(Function(self._is_instance))
        if (package, name) == ("transformers", "apply_chunking_to_forward"):
            return Proxy(Function(_call_unchunked))
        if package == "torch" and name in ("is_scripting", "is_tracing"):
            return Proxy(Function(lambda: False))  # those tracers get the module's own `forward`
        if package == "torch":
            return Proxy(Function(functools.partial(self.record_call, value)))
        return Proxy(Function(self.inline(value)))

    def _is_instance(self, value: Any, classes: Any) -> bool:
        if is_constant(value):
            return isinstance(value, _resolve_classes(classes))
        if not (path := getattr(get_symbol(value), "path", None)):
            raise Untraceable("tests a value's type")
        return self.guards.add_call(isinstance, path, self.guards.bind(_resolve_classes(classes)))

    def _create_default_proxy(self, default: Any) -> Any:
        """Return a proxy for a parameter's `default`, which may be mutable or have side effects."""
        return default if is_constant(default) else self.create_proxy(self.guards.bind(default))

    def inline(self, function: Any, instance: "Object | None" = None) -> Callable[..., Any]:
        """Return a copy of a Python function that sees proxies. `instance` is a method's `self`."""
        function, deprecated_keywords = unwrap_forward(function)
        if not inspect.isfunction(function):
            raise Untraceable(f"calls {getattr(function, '__name__', type(function).__name__)}")
        code, closure = function.__code__, function.__closure__
        if code.co_freevars not in ((), ("__class__",)):
            raise Untraceable("is wrapped, or has a closure")
        if reason := find_untraceable_operation(code):
            raise Untraceable(reason)
        self.inlined_codes.append(code)
        scope = _Globals(self, function.__globals__)
        if closure and instance:
            scope["super"] = lambda: Proxy(Super(instance, closure[0].cell_contents))
        copy = types.FunctionType(code, scope, None, None, closure)
        copy.__defaults__ = tuple(map(self._create_default_proxy, function.__defaults__ or ()))
        keyword_defaults = (function.__kwdefaults__ or {}).items()
        copy.__kwdefaults__ = {name: self._create_default_proxy(v) for name, v in keyword_defaults}

        def call_copy(*args: Any, **kwargs: Any) -> Any:
            if keywords := deprecated_keywords & kwargs.keys():
                raise Untraceable(f"is passed the deprecated keyword {min(keywords)}")
            return copy(*args, **kwargs)

        return call_copy


class Object(Symbol):
    """A module, a config or a container at `path`. Whatever is read from it becomes a guard."""

    def __init__(self, tracer: Tracer, path: str, create_node: NodeFactory | None) -> None:
        self.tracer, self.guards, self.path = tracer, tracer.guards, path
        self.get_node = create_node and functools.cache(create_node)
        self.value = self.guards.evaluate(path)
        self.description = f"an object of type {type(self.value).__name__}"

    def _derive_node(self, *accessors: tuple[Callable[..., Any], Any]) -> NodeFactory | None:
        """Return a function that adds a node for each `(function, key)` in `accessors`."""
        if not (get_node := self.get_node):
            return None

        def read_member(node: fx.Node, accessor: tuple[Callable[..., Any], Any]) -> fx.Node:
            return self.tracer.graph.call_function(accessor[0], (node, accessor[1]))

        return lambda: functools.reduce(read_member, accessors, get_node())

    def _is_data(self, name: str) -> bool:
        """Return whether the attribute `name` is absent, or anything but a child or code."""
        if isinstance(self.value, types.ModuleType) and self.value.__name__.startswith("torch"):
            return False
        is_child = isinstance(self.value, nn.Module) and name in self.value._modules
        return not is_child and not callable(inspect.getattr_static(self.value, name, None))

    def get_attribute(self, name: str) -> Any:
        self.tracer.record_read(name, self._is_data(name))
        descriptor = inspect.getattr_static(self.value, name, MISSING)
        if isinstance(self.value, nn.Module) and descriptor is MISSING:
            for group in ("_modules", "_parameters"):
                if name in vars(self.value)[group]:  # much faster than attribute access
                    create_node = self._derive_node((getattr, group), (operator.getitem, name))
                    return self.tracer.create_proxy(f"{self.path}.{group}[{name!r}]", create_node)
        if isinstance(descriptor, property):
            is_parametrized = descriptor.fget.__module__ == parametrize.__name__
            parametrization_path = f"{self.path}.parametrizations[{name!r}]"
            if is_parametrized and self.guards.add_call(_has_buffers, parametrization_path):
                self.reject(f"reads the parametrized .{name} of")
            if get_package(descriptor.fget) not in TRUSTED_PACKAGES:
                getter_path = f"{get_attribute_path(f'type({self.path})', name)}.fget"
                return self.bind_method(self.guards.add(getter_path))()
        optional_path = f"getattr({self.path}, {name!r}, MISSING)"
        if (value := self.guards.evaluate(optional_path)) is MISSING:
            self.guards.add(optional_path)
            raise AttributeError(name)
        path = get_attribute_path(self.path, name)
        if inspect.ismethod(value) and value.__self__ is self.value:
            return self.bind_method(self.guards.add(f"{path}.__func__"))
        return self.tracer.create_proxy(path, self._derive_node((getattr, name)))

    def bind_method(self, function: Any) -> Proxy:
        if isinstance(self.value, type):
            raise Untraceable(f"calls {self.value.__name__}.{function.__name__}")
        return Proxy(Function(functools.partial(self.tracer.inline(function, self), Proxy(self))))

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.get_node or not isinstance(self.value, nn.Module):
            self.reject("calls")
        result = self.tracer.record_unknown_call(self.get_node(), args, kwargs)
        get_symbol(result).get_node().meta["child"] = self.path
        return result

    def _is_stale(self) -> bool:
        """Return whether a child could have changed its items since the guards were checked."""
        return self.tracer.has_called_unknown_code and isinstance(self.value, _MUTABLE_CONTAINERS)

    @functools.cached_property
    def _keys(self) -> Any:
        cls = type(self.value)
        if _inherits_sequence_methods(cls, nn.Sequential, nn.ModuleList):
            return self.guards.add(f"tuple({self.path}._modules)")
        if not _inherits_sequence_methods(cls, list, tuple):
            self.reject("reads the items of")
        return range(self.guards.add(f"len({self.path})"))

    def _get_keys(self) -> Any:
        if self._is_stale():
            self.reject("calls a child before it reads the length of")
        return self._keys

    def _read_item(self, key: Any) -> Any:
        if isinstance(self.value, nn.Module):
            create_node = self._derive_node((getattr, "_modules"), (operator.getitem, key))
            return self.tracer.create_proxy(f"{self.path}._modules[{key!r}]", create_node)
        create_node = self._derive_node((operator.getitem, key))
        return self.tracer.create_proxy(f"{self.path}[{key!r}]", create_node)

    def get_length(self) -> int:
        return len(self._get_keys())

    def iterate(self, caller: types.FrameType | None) -> Iterator[Any]:
        index = 0
        while index < len(keys := self._get_keys()):
            yield self._read_item(keys[index])
            index += 1

    def get_item(self, index: Any) -> Any:
        if type(self.value).__name__ == "ClassInstantier" and type(index) is str:
            return self._instantiate_activation(index)
        if self._is_stale():
            return self.tracer.record_call(operator.getitem, Proxy(self), index)
        if type(self.value) in (dict, collections.OrderedDict) and type(index) in (str, int):
            return self._read_item(index)
        keys = self._get_keys()[index]
        if type(index) is not slice:
            return self._read_item(keys)
        return (tuple if isinstance(self.value, tuple) else list)(map(self._read_item, keys))

    def _instantiate_activation(self, name: str) -> Proxy:
        """Return the `forward` of the activation `name`; transformers builds it at each lookup."""
        self.guards.add(f"dict.get({self.path}, {name!r})")
        activation = Object(self.tracer, self.guards.bind(self.value[name]), None)
        return activation.get_attribute("forward")

    def to_bool(self) -> bool:
        if self._is_stale():
            return self.tracer.record_branch(Proxy(self))
        return self.guards.add(f"bool({self.path})")

    def to_argument(self, is_read_only: bool) -> Any:
        if type(self.value) is list and is_read_only and not self._is_stale():
            return self.tracer.create_argument(list(self.iterate(None)), is_read_only)
        if not self.get_node or not isinstance(self.value, (list, tuple, dict)):
            self.reject("passes on")
        return self.get_node()


class Super(Symbol):
    """The result of `super()` in a method of `cls`."""

    def __init__(self, instance: Object, cls: type) -> None:
        self.instance, self.cls = instance, cls

    def get_attribute(self, name: str) -> Any:
        guards = self.instance.guards
        path = get_attribute_path(f"super({guards.bind(self.cls)}, {self.instance.path})", name)
        return self.instance.bind_method(guards.add(f"{path}.__func__"))


class _Globals(dict[str, Any]):
    def __init__(self, tracer: Tracer, real_globals: dict[str, Any]) -> None:
        super().__init__(__name__=real_globals.get("__name__"))
        self.tracer, self.real_globals = tracer, real_globals

    def __missing__(self, name: str) -> Any:
        namespace = self.real_globals if name in self.real_globals else vars(builtins)
        self.tracer.record_read(name, is_constant(namespace[name]))
        return self.tracer.create_proxy(f"{self.tracer.guards.bind(namespace)}[{name!r}]")


def trace(guards: Guards, path: str, function: Any, signature: Signature) -> fx.Graph:
    """Return the graph of a method of the module at `path`, which takes it and each argument."""
    try:
        return join_branches(functools.partial(_trace_branch, guards, path, function, signature))
    except UndecidedBranch:
        raise Untraceable("has too many data-dependent branches") from None


def _trace_branch(
    guards: Guards, path: str, function: Any, signature: Signature, decisions: Decisions
) -> fx.Graph:
    tracer = Tracer(guards, decisions)
    module, values = tracer.graph.placeholder("module"), []
    for index, argument_type in enumerate(signature.argument_types):
        node = tracer.graph.placeholder(f"argument{index}")
        node.meta["is_tensor"] = argument_type == TENSOR
        proxy = tracer.wrap_node(node, cls=Value if argument_type == TENSOR else OpaqueValue)
        values.append(proxy if argument_type in (TENSOR, OTHER) else argument_type)
    positional_count = len(values) - len(signature.keywords)
    keywords = dict(zip(signature.keywords, values[positional_count:], strict=True))
    try:
        method = Object(tracer, path, lambda: module).bind_method(function)
        tracer.graph.output(tracer.create_argument(method(*values[:positional_count], **keywords)))
    except (Untraceable, UndecidedBranch):
        raise
    except Exception as error:  # an operation that a proxy lacks, or the function's own error
        raise Untraceable(f"cannot be traced ({type(error).__name__})") from error
    names = tuple(sorted(tracer.names_read_after_call))  # guarded, since hooks can change
    if names and guards.add_call(has_hook_that_assigns, "self", repr(names)):
        raise Untraceable("reads an attribute after a hook that may assign to it")
    if tracer.unused_attributes:
        raise Untraceable("tests whether a value's attribute is None")
    if any(map(can_be_none, tracer.graph.nodes)) and any(
        compares_result_with_none(code, has_known_arguments=not index)
        for index, code in enumerate(tracer.inlined_codes)
    ):
        raise Untraceable("tests whether a result is None")
    return tracer.graph
