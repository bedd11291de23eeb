"""Finds the attributes and globals that a module's children and hooks may assign while they run."""

import functools
import inspect
import itertools
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ..internals import find_nested_forward_hooks
from .bytecode import get_instructions, get_referenced_values, walk_code
from .subclasses import get_original_class

ANY_ATTRIBUTE = "*"  # stands for a name that is computed at run time
# Their properties have no side effects, so a guard may evaluate them.
TRUSTED_PACKAGES = ("torch", "transformers", "peft", "triton_ops")
_LIBRARIES = sys.stdlib_module_names | {"accelerate", "triton", *TRUSTED_PACKAGES}
_ASSIGNING_OPCODES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
_REFLECTIVE_NAMES = frozenset({
    "setattr", "delattr", "__setattr__", "__delattr__", "register_buffer", "__dict__", "vars",
})  # fmt: skip
_names_by_hook = weakref.WeakKeyDictionary[Any, dict[type, frozenset[str]]]()


def is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _get_assigned_names(code: types.CodeType, is_library_code: bool) -> set[str]:
    """Return the attributes and globals that `code` itself assigns or deletes."""
    names = {i.argument for i in get_instructions(code) if i.operation in _ASSIGNING_OPCODES}
    if not _REFLECTIVE_NAMES.isdisjoint(code.co_names):
        names |= {constant for constant in code.co_consts if isinstance(constant, str)}
        if not is_library_code:
            names.add(ANY_ATTRIBUTE)
    if not is_library_code and {"train", "eval"} & set(code.co_names):
        names.add("training")
    return names


def _get_methods(cls: type) -> Iterator[Any]:
    """Yield what a user's code could run on an existing instance of `cls`."""
    for base in cls.__mro__:
        if not is_library(base.__module__):
            yield from (value for name, value in vars(base).items() if name != "__init__")


def _get_references(function: types.FunctionType) -> Iterator[Any]:
    """Yield the values that `function` refers to, with those that it reads from Python modules."""
    for value in get_referenced_values(function):
        yield value
        if type(value) is types.ModuleType and not is_library(value.__name__):
            for code in walk_code(function.__code__):
                yield from map(vars(value).get, code.co_names)


def _scan_assignments(roots: Iterable[Any], cls: type) -> frozenset[str]:
    """Return the names that `roots` may assign, with the code that they refer to.

    That includes the methods of `cls` that they name. PyTorch's own functions are not followed.
    """
    names: set[str] = set()
    pending, visited = list(roots), dict[int, Any]()
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        visited[id(value)] = value
        if type(value) is types.FunctionType:
            if (module_name := value.__globals__.get("__name__", "")).startswith("torch."):
                continue
            pending += _get_references(value)
            for code in walk_code(value.__code__):
                names |= _get_assigned_names(code, is_library(module_name))
                pending += [vars(base).get(name) for name in code.co_names for base in cls.__mro__]
        elif type(value) is functools.partial:
            pending += [value.func, *value.args, *value.keywords.values()]
        elif type(value) is types.MethodType:
            pending += [value.__func__, value.__self__]
        elif type(value) in (staticmethod, classmethod):
            pending.append(value.__func__)
        elif type(value) is property:
            pending += [value.fget, value.fset]
        elif issubclass(type(value), type):
            pending += _get_methods(value)
        else:
            pending.append(type(value))
    return frozenset(names)


@functools.lru_cache(maxsize=1024)
def _scan_module_class(cls: type) -> frozenset[str]:
    methods = [inspect.getattr_static(cls, name) for name in ("forward", "__call__")]
    return _scan_assignments(methods, cls)


@functools.lru_cache(maxsize=1024)
def _scan_state_class(cls: type) -> frozenset[str]:
    """Return the names that the methods of `cls` assign, for an object that a child holds."""
    bases = [base for base in cls.__mro__ if not base.__module__.startswith("transformers.")]
    names = {name for base in bases for name in vars(base) if not name.startswith("__")}
    return _scan_assignments([inspect.getattr_static(cls, name, None) for name in names], cls)


def _scan_callback(callback: Any, cls: type) -> frozenset[str]:
    if inspect.ismethod(callback):
        return _scan_assignments([callback.__func__], type(callback.__self__))
    if inspect.isfunction(callback) or isinstance(callback, functools.partial):
        return _scan_assignments([callback], cls)
    return _scan_assignments([inspect.getattr_static(type(callback), "__call__")], type(callback))


def find_assigned_names(module: nn.Module) -> set[str]:
    """Return the names that calling a descendant of `module` may assign, apart from its hooks."""
    names: set[str] = set()
    for descendant in itertools.islice(module.modules(), 1, None):
        cls: type = get_original_class(type(descendant))
        names |= _scan_module_class(cls)
        for value in vars(descendant).values():
            if callable(value):
                names |= _scan_callback(value, cls)
            else:
                value_class: type = type(value)
                names |= _scan_state_class(value_class)
    return names


def _scan_hook(hook: Any, cls: type) -> frozenset[str]:
    """Return the names that `hook` may assign when it is called on a module of class `cls`."""
    if not (type(hook).__weakrefoffset__ and hook.__hash__):
        return _scan_callback(hook, cls)
    if cls not in (names_by_class := _names_by_hook.setdefault(hook, {})):
        names_by_class[cls] = _scan_callback(hook, cls)
    return names_by_class[cls]


def find_names_assigned_by_hooks(module: nn.Module) -> set[str]:
    """Return the names that the hooks which run inside `module` may assign."""
    hooks = find_nested_forward_hooks(module)
    return {name for hook, cls in hooks for name in _scan_hook(hook, cls)}


def has_hook_that_assigns(module: nn.Module, names: tuple[str, ...]) -> bool:
    return not find_names_assigned_by_hooks(module).isdisjoint(names)
