"""Converts between the flat arguments of a call and named tuples, and builds op schemas."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from ..runtime.specs import TensorSpec

type Tensors = Sequence[Any]  # each item is a Tensor or None
type AttributeValues = tuple[Any, ...]
Shape = Annotated[tuple[int, ...], "may be symbolic"]
INFERRED: Any = None  # the default of an attribute that `Operator.check` infers
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor", Tensor | None: "Tensor?", torch.dtype: "ScalarType", complex: "Scalar",
    bool: "bool", int: "int", float: "float", str: "str",
    Shape: "SymInt[]", tuple[int, ...]: "int[]", tuple[str, str]: "str[]",
}  # fmt: skip
SPECS_SCHEMA = "SymInt[] sizes, int[] ranks, str[] dtypes"


class Fields:
    """The fields `names` of `tuple_type` that an operator uses, in order. The default is all."""

    def __init__(self, tuple_type: Any, *names: str) -> None:
        fields = tuple_type._fields
        self.tuple_type, self.names = tuple_type, names or fields
        self._is_prefix = self.names == fields[: len(self.names)]
        self._indices = [self.names.index(f) if f in self.names else len(fields) for f in fields]

    def unflatten(self, values: Sequence[Any]) -> Any:
        """Return the named tuple of `values`, with None in every other field."""
        n_values = len(values)
        if self._is_prefix and n_values == len(self._indices):  # the first two are fast paths
            return self.tuple_type(*values)
        if self._is_prefix:
            return self.tuple_type(*values, *[None] * (len(self._indices) - n_values))
        return self.tuple_type(*[values[i] if i < n_values else None for i in self._indices])

    def flatten(self, named_tuple: Any) -> tuple[Any, ...]:
        if self._is_prefix:
            return named_tuple[: len(self.names)]
        return tuple([getattr(named_tuple, name) for name in self.names])

    def declare(self, argument_names: Sequence[str]) -> tuple[str, ...]:
        """Return the fields in `torch.library` notation, named `argument_names` if it is given.

        In `argument_names`, a trailing "?" marks an optional tensor.
        """
        types = [_SCHEMA_TYPES[self.tuple_type.__annotations__[name]] for name in self.names]
        if not argument_names:
            return tuple(map(" ".join, zip(types, self.names, strict=True)))
        return tuple(
            f"Tensor? {name[:-1]}" if name.endswith("?") else f"{type_name.rstrip('?')} {name}"
            for type_name, name in zip(types, argument_names, strict=True)
        )


class Schema:
    """The arguments of an op: `tensors`, then `attributes`, each declared as "type name"."""

    def __init__(self, operands: Fields, attributes_type: Any, names: Sequence[str]) -> None:
        self.operands, self.attributes_type = operands, attributes_type
        self.tensors = operands.declare(names[: len(operands.names)])
        self.attributes = Fields(attributes_type).declare(names[len(operands.names) :])

    def unflatten_operands(self, tensors: Tensors) -> Any:
        return self.operands.unflatten(tensors)

    def unflatten_attributes(self, attribute_values: AttributeValues) -> Any:
        return self.attributes_type(*attribute_values)

    def flatten_attributes(self, attributes: Any) -> AttributeValues:
        return tuple(attributes)


def flatten_specs(specs: Sequence[TensorSpec | None]) -> tuple[list[int], list[int], list[str]]:
    """Return `specs` as the arguments of `SPECS_SCHEMA`, because a schema has no nested types."""
    return (
        [size for spec in specs if spec for size in spec.shape],
        [len(spec.shape) if spec else 0 for spec in specs],
        [str(spec.dtype).removeprefix("torch.") if spec else "" for spec in specs],
    )


def unflatten_specs(sizes: list[int], ranks: list[int], dtypes: list[str]) -> tuple[Any, ...]:
    specs: list[TensorSpec | None] = []
    for rank, dtype in zip(ranks, dtypes, strict=True):
        specs.append(TensorSpec(tuple(sizes[:rank]), getattr(torch, dtype)) if dtype else None)
        sizes = sizes[rank:]
    return tuple(specs)


def make_hashable(attribute_values: Sequence[Any]) -> AttributeValues:
    return tuple([tuple(value) if type(value) is list else value for value in attribute_values])
