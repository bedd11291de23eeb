"""`QuantizationConfig`, which works without importing transformers until it is used."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..nn.schemes import find_scheme
from .api import DEFAULT_SCHEME


@dataclasses.dataclass(frozen=True)
class QuantizationConfig:
    """Makes transformers' `from_pretrained` quantize each layer as it loads it.

    The result equals that of `quantize_model` without calibration, but only one float weight of
    the quantized layers is in memory at a time. This needs the `models` extra.

    Args:
        scheme: "w8a8", "fp8", "w8a16", "w4a16" or "w4a16_asym".
        group_size: the number of input features per weight scale, as in `quantize_model`.
        skip: patterns for the layers to keep in float, as in `quantize_model`.

    Example:
        >>> config = QuantizationConfig("w4a16", skip=["down_proj"])
        >>> AutoModelForCausalLM.from_pretrained(name, quantization_config=config)  # doctest: +SKIP
    """

    scheme: str = DEFAULT_SCHEME
    group_size: int | None = None
    skip: Sequence[str] = ()

    def __post_init__(self) -> None:
        find_scheme(self.scheme, self.group_size)  # raises before anything is downloaded

    @property
    def quant_method(self) -> str:
        """The name of the quantizer. Importing its module registers it with transformers."""
        from .streaming import METHOD

        return METHOD

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, **dataclasses.asdict(self)}
