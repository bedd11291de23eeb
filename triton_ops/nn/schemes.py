"""The quantization schemes of a linear layer."""

from typing import Any, NamedTuple

import torch

from ..checks import check_choice, check_int
from ..epilogue.quant_spec import Quant
from ..ops.linear.arguments import E4M3, PACKED
from ..runtime.launch import cdiv
from ..runtime.specs import TensorSpec


class LinearScheme(NamedTuple):
    dtype: torch.dtype  # of the quantized values
    bits: int = 8
    quantizes_input: bool = False  # to `dtype`; if False, integer weights are packed
    group_size: int = 0  # input features per weight scale, or 0 for all
    block_rows: int = 1  # output features per weight scale, or 0 for all; only from checkpoints
    has_zero_points: bool = False
    # Only loaded checkpoints set the fields below.
    input_group: int = 0  # features per input scale, or 0 for one scale per token
    has_input_scale: bool = False  # whether the input scale is static

    @property
    def is_packed(self) -> bool:
        return self.dtype == torch.int8 and not self.quantizes_input

    @property
    def needs_checkpoint(self) -> bool:
        """Whether this package can only load such a layer, and not round a weight for it."""
        has_unpacked_zero_points = self.has_zero_points and not self.is_packed
        return self.block_rows != 1 or self.has_input_scale or has_unpacked_zero_points

    @property
    def qdata_name(self) -> str:
        return "weight_packed" if self.is_packed else "weight"

    def input_quant(self) -> Quant | None:
        """Return the `Quant` of the input, or None unless it is dynamically quantized."""
        if not self.quantizes_input or self.has_input_scale:
            return None
        if self.input_group:
            return Quant(self.dtype, "group", group_size=self.input_group)
        return Quant(self.dtype)

    def get_validation_error(self, in_features: int) -> str | None:
        """Return why a layer with `in_features` cannot use this scheme, or None."""
        # The last block of a block-quantized weight may be partial.
        for size in (self.group_size if self.block_rows == 1 else 0, self.input_group):
            if size and in_features % size:
                return f"groups of {size} do not divide its {in_features} inputs"
        return None

    def make_specs(self, n_in: int, n_out: int, dtype: torch.dtype) -> dict[str, TensorSpec]:
        """Return the specs of the weight's tensors, in the compressed-tensors format."""
        per_word, n_groups = 32 // self.bits, cdiv(n_in, self.group_size or n_in)
        qdata = TensorSpec((n_out, n_in), self.dtype)
        if self.is_packed:
            qdata = TensorSpec((n_out, cdiv(n_in, per_word)), PACKED)
        scales = (cdiv(n_out, self.block_rows), n_groups) if self.block_rows else (1,)
        specs = {self.qdata_name: qdata, "weight_scale": TensorSpec(scales, dtype)}
        if self.has_zero_points:
            specs["weight_zero_point"] = TensorSpec((cdiv(n_out, per_word), n_groups), PACKED)
        if self.has_input_scale:
            specs["input_scale"] = TensorSpec((1,), torch.float32)
        return specs


SCHEMES = {
    "w8a8": LinearScheme(torch.int8, quantizes_input=True),
    "fp8": LinearScheme(E4M3, quantizes_input=True),
    "w8a16": LinearScheme(torch.int8),
    "w4a16": LinearScheme(torch.int8, bits=4, group_size=128),
    "w4a16_asym": LinearScheme(torch.int8, bits=4, group_size=128, has_zero_points=True),
}


def find_scheme(scheme: Any, group_size: int | None = None) -> LinearScheme:
    """Return the `LinearScheme` for the name or object `scheme`, with `group_size` if given."""
    if not isinstance(scheme, LinearScheme):
        check_choice("scheme", scheme, SCHEMES)
        scheme = SCHEMES[scheme]
    if group_size is None:
        return scheme
    if check_int("group_size", group_size) < 1 or scheme.quantizes_input:
        raise ValueError(
            f"group_size must be positive, for 'w8a16', 'w4a16' or 'w4a16_asym'; got {group_size}"
        )
    return scheme._replace(group_size=group_size)
