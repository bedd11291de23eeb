"""Records a model's forward passes, to find each linear layer's input range and its producer.

A *producer* is a norm or a linear layer. Dividing a column of its output by a factor changes
nothing else if the output reaches only linear layers, its *consumers*, through operators that keep
the columns apart. A producer is *excluded* as soon as anything else may depend on it.
"""

import collections
import contextlib
import gc
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..internals import get_tensor_leaves, has_hooks
from ..nn.float_layers import derives_from_linear
from ..patching.side_effects import is_library
from .norm_scaling import find_weight_offset, is_norm_like
from .selection import count_owners, get_ancestors
from .unexecuted_code import Coverage

# These propagate a positive factor from their first argument, if they keep its last dimension.
_HOMOGENEOUS_FUNCTIONS = frozenset({
    "to", "type_as", "float", "half", "bfloat16", "contiguous", "clone", "detach", "view",
    "reshape", "flatten", "squeeze", "unsqueeze", "dropout", "relu",
})  # fmt: skip
_PRODUCTS = frozenset({"mul", "__mul__", "__rmul__"})
_METADATA_METHODS = frozenset(
    {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__"}
)


class DataflowRecorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, layers: Collection[nn.Module]) -> None:
        """`layers` are those that will be quantized."""
        super().__init__()
        self.model, self.layers = model, layers
        self.absmax: dict[nn.Module, Tensor] = {}  # of each feature of a layer's input
        self.weight_offsets: dict[nn.Module, int] = {}  # of each norm
        self._producers: dict[nn.Module, set[Any]] = collections.defaultdict(set)  # None: unknown
        self._candidates = {*layers, *filter(is_norm_like, model.modules())}
        self._owners = {id(p): m for m in self._candidates for p in m.parameters()}
        owner_counts = count_owners(model)
        # Modules whose parameters must not change, as producers or as consumers.
        self._frozen = set(filter(has_hooks, self._candidates))
        for module in self._candidates:
            if any(owner_counts[id(p)] > 1 or p.is_meta for p in module.parameters()):
                self._frozen.add(module)
        self._excluded: set[nn.Module] = set()
        self._called: set[nn.Module] = set()
        self._checked_shapes: set[Any] = set()
        self._tensor_producers = WeakTensorKeyDictionary()
        self._coverage = Coverage(self._get_producers)
        self._stack: list[nn.Module] = []
        self._is_paused = False

    def _get_producers(self, value: Any) -> set[nn.Module]:
        tensors = get_tensor_leaves(value) if isinstance(value, (Tensor, list, tuple, dict)) else ()
        return {self._tensor_producers[t] for t in tensors if t in self._tensor_producers}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        is_metadata_attribute = name == "__get__" and not get_tensor_leaves(result)
        if self._is_paused or is_metadata_attribute or name in _METADATA_METHODS:
            return result
        tensors = get_tensor_leaves((args, kwargs))
        current = self._stack[-1] if self._stack else None
        self._frozen |= {self._owners.get(id(t), current) for t in tensors} - {current, None}  # type: ignore[arg-type]
        if current in self.layers:
            return result
        tracked = [t for t in tensors if t in self._tensor_producers]
        if tracked and _propagates_factor(name, args, tracked[-1], result):
            self._tensor_producers[result] = self._tensor_producers[tracked.pop()]
        self._excluded |= self._get_producers(tracked)
        return result

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _enter_module(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._stack.append(module)
        self._called.add(module)
        if module in self.layers:
            (x,) = get_tensor_leaves((args, kwargs))
            self._producers[module].add(self._tensor_producers.get(x))
            with self._pause():
                if x.numel():
                    absmax = x.reshape(-1, x.shape[-1]).abs().amax(0).float()
                    self.absmax[module] = absmax.maximum(self.absmax.get(module, absmax))

    def _exit_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._stack.pop()
        # A user may call the module around a producer, and so read its output.
        children = set(module.children())
        self._excluded |= self._get_producers(output) & children
        if module not in self._candidates or not isinstance(output, Tensor):
            self._excluded.add(module)
            return
        if not derives_from_linear(module) and module not in self._frozen:
            with self._pause():
                self._check_norm(module, args, kwargs, output)
        self._tensor_producers[output] = module

    def _check_norm(self, norm: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        if (key := (norm, output.ndim)) not in self._checked_shapes and output.numel():
            self._checked_shapes.add(key)
            if (offset := find_weight_offset(norm, args, kwargs, output)) is None:
                self._excluded.add(norm)
            else:
                self.weight_offsets[norm] = offset

    def record(self, args: Any, kwargs: Any) -> None:
        """Run the model on one batch."""
        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    before, after = self._enter_module, self._exit_module
                    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(after, with_kwargs=True))
            with self, self._coverage.record():
                output = self.model(*args, **kwargs)
        # A tensor that is still alive is part of the output, whatever its type, or was stored.
        consumed = set().union(*self._producers.values()) - self._excluded
        if not consumed.isdisjoint(self._tensor_producers.values()):
            gc.collect()  # which is slow, but only a reference cycle may keep the tensor alive
        self._excluded.update(self._tensor_producers.values())
        del output

    def find_groups(self) -> dict[nn.Module, list[nn.Module]]:
        """Return each producer that can take a factor, with all of its consumers."""
        consumers = collections.defaultdict(list)
        excluded = self._excluded | self._coverage.find_exposed_producers()
        for layer, producers in self._producers.items():
            for producer in producers - excluded - {None}:
                consumers[producer].append(layer)
        names = collections.defaultdict(list)
        for name, module in self.model.named_modules(remove_duplicate=False):
            names[module].append(name)
        return {
            producer: layers
            for producer, layers in consumers.items()
            if all(len(self._producers[layer]) == 1 and layer in self.absmax for layer in layers)
            and self._frozen.isdisjoint([producer, *layers])
            and not self._coverage.has_untaken_branch(type(producer))
            and not self._has_unreached_use([n for m in (producer, *layers) for n in names[m]])
        }

    def _has_unreached_use(self, names: list[str]) -> bool:
        """Return whether code that calibration did not reach may use a module in `names`."""
        paths = [get_ancestors(self.model, name) for name in names]
        for path in paths:
            attribute = next((name for _, name in reversed(path) if not name.isdigit()), None)
            classes = {type(module) for module, _ in path}
            if any(attribute in self._coverage.find_unexecuted_attributes(c) for c in classes):
                return True
        ancestors = [[m for m, _ in path if m in self._called] for path in paths]
        scope = [m for m in ancestors[0] if all(m in modules for modules in ancestors)][-1]
        return self._has_unreached_module(scope, is_library(type(scope).__module__))

    def _has_unreached_module(self, module: Any, is_library_code: bool) -> bool:
        if module not in self._called:
            has_tensors = bool([*module.parameters(False), *module.buffers(False)])
            is_leaf = not list(module.children())
            is_inert = is_library_code or isinstance(module, (nn.Dropout, nn.ModuleList))
            if has_tensors or (is_leaf and not is_inert):
                return True
        else:
            is_library_code = is_library(type(module).__module__)
        return any(self._has_unreached_module(m, is_library_code) for m in module.children())


def _propagates_factor(name: str, args: Any, tensor: Tensor, result: Any) -> bool:
    """Return whether scaling the columns of `tensor` scales those of `result` equally."""
    is_first = bool(args) and tensor is args[0]
    is_homogeneous = name in _PRODUCTS or (name in _HOMOGENEOUS_FUNCTIONS and is_first)
    if not is_homogeneous or not isinstance(result, Tensor):
        return False
    return result.is_floating_point() and result.shape[-1:] == tensor.shape[-1:]
