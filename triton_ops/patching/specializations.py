"""Caches the fused versions of a class's method, each with the guards that make it valid."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..internals import is_traced, is_transformed, run_at_trace_time
from ..nn.shared_input import SharedInput
from .graphs import compile_graph
from .guards import Guards
from .module_state import ModuleState
from .proxies import Untraceable
from .rewriting import rewrite_graph
from .rotary import ROTARY_LABEL, fuse_rotary_calls
from .tracing import OTHER, TENSOR, Signature, trace

EXPERTS_GATE = "_apply_gate"  # the only part of transformers' experts that is not a matmul
MAX_SPECIALIZATIONS = 256  # of a class, for a signature
MAX_TRACES = 32  # per module; more means that an attribute or an argument changes constantly
ONE_TENSOR = Signature()


class Specialization(NamedTuple):
    reason: str  # why there is no function
    check_guards: Callable[[nn.Module], bool] = lambda module: True
    function: Callable[..., Any] | None = None  # takes the module, then each argument by position
    labels: tuple[str, ...] = ()  # the function that each fused region calls
    has_quantized_fusion: bool = False


_UNSTABLE = Specialization("its attributes keep changing")
_NOT_TRACED = Specialization("it was first called this way under a dispatch mode or a transform")


def get_signature(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the fields of the call's `Signature` as a plain tuple, which is faster to build."""
    if len(args) == 1 and not kwargs:
        return ONE_TENSOR
    argument_types = [
        value
        if value is None or type(value) is bool
        else TENSOR
        if type(value) is Tensor or isinstance(value, (Tensor, SharedInput))
        else OTHER
        for value in (*args, *kwargs.values())
    ]
    return tuple(argument_types), tuple(kwargs)


def _get_default_signature(method: Any) -> Signature:
    """Return the signature of a call with a tensor for each required argument of `method`."""
    try:
        _, *parameters = inspect.signature(method).parameters.values()
    except (TypeError, ValueError):  # it is not written in Python
        return ONE_TENSOR
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return Signature((TENSOR,) * max(len(required), 1))


class SpecializationCache:
    def __init__(self, cls: Any) -> None:
        self.cls, self.method_name = cls, EXPERTS_GATE if hasattr(cls, EXPERTS_GATE) else "forward"
        self._by_signature: dict[Signature, list[Specialization]] = {}
        self._quantized_modules = weakref.WeakValueDictionary[int, nn.Module]()

    def search(self, module: nn.Module, signature: Signature) -> Specialization | None:
        """Return a known specialization whose guards hold for `module`."""
        for specialization in self._by_signature.get(signature, []):
            if specialization.check_guards(module):
                return specialization
        return None

    def select(self, module: nn.Module, signature: Signature, state: ModuleState) -> Specialization:
        """Return the specialization for a call of `module`, which is traced if none is known."""
        specialization = state.specializations.get(signature)
        if specialization and specialization.check_guards(module):
            return specialization
        if state.trace_count >= MAX_TRACES:
            return _UNSTABLE
        if not (specialization := self.search(module, signature)):
            if is_traced() or is_transformed():  # which would record the pattern matching
                return _NOT_TRACED
            state.trace_count += 1
            specialization = self._specialize(module, Signature(*signature))
            known = self._by_signature.get(signature, [])
            self._by_signature[signature] = [specialization, *known][:MAX_SPECIALIZATIONS]
        state.specializations[signature] = specialization
        if specialization.has_quantized_fusion:
            self._quantized_modules[id(module)] = module
        return specialization

    def search_quantized(self, module: nn.Module, signature: Signature) -> Specialization | None:
        """Return a specialization with a quantized fusion, while Dynamo traces `module`."""
        name = _prepare_quantized(self.cls, signature)
        for specialization in getattr(self, name) if name else ():
            if specialization.check_guards(module):
                return specialization
        return None

    def prepare_quantized(self, signature: Signature) -> str:
        """Trace the quantized modules, and return the attribute that lists their specializations.

        Dynamo guards each object that it reads, so a list gets a new attribute if it changes.
        """
        known = self._by_signature.setdefault(signature, [])
        for module in list(self._quantized_modules.values()):
            if len(known) < MAX_SPECIALIZATIONS and not self.search(module, signature):
                known.insert(0, self._specialize(module, Signature(*signature)))
        if not (candidates := tuple(s for s in known if s.has_quantized_fusion)):
            return ""
        name = "_".join(["quantized", *[str(id(candidate)) for candidate in candidates]])
        vars(self).setdefault(name, candidates)
        return name

    def select_default(self, module: nn.Module) -> Specialization:
        signature = _get_default_signature(getattr(self.cls, self.method_name))
        return self.select(module, signature, ModuleState())

    def _specialize(self, module: nn.Module, signature: Signature) -> Specialization:
        guards = Guards(module)
        method = guards.add(f"{guards.bind(self.cls)}.{self.method_name}")
        try:
            graph = trace(guards, "self", method, signature)
            with torch.no_grad():
                labels = rewrite_graph(graph, guards)
            if labels:
                is_quantized = any(hasattr(n.target, "is_quantized_fusion") for n in graph.nodes)
                function = compile_graph(graph)
                return Specialization("", guards.compile(), function, labels, is_quantized)
            reason = "no kernel computes what it does"
        except Untraceable as error:
            reason = f"its {self.method_name} {error}"
        except Exception as error:  # the module's own method is still right
            reason = f"rewriting its {self.method_name} raised {error!r}"
        if function := fuse_rotary_calls(method, signature, guards):
            return Specialization("", guards.compile(), function, (ROTARY_LABEL,))
        return Specialization(reason, guards.compile())


get_specialization_cache = functools.cache(SpecializationCache)


@run_at_trace_time
def _prepare_quantized(cls: Any, signature: Signature) -> str:
    return get_specialization_cache(cls).prepare_quantized(signature)
