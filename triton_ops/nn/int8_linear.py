"""The "w8a8" layer, with the `state_dict` keys and shapes of its first release."""

from typing import Any

import torch
from torch import Tensor, nn

from ..epilogue.quant_spec import Quant
from ..ops.linear.arguments import WIDTH_MULTIPLE
from ..runtime.specs import TensorSpec
from .float_layers import check_is_only_linear
from .quantized_linear import QuantizedLinear
from .schemes import LinearScheme


class Int8Linear(QuantizedLinear):
    """A `QuantizedLinear` with the scheme "w8a8", whose scales and bias are always float32.

    Create one with `from_linear`. The constructor creates a layer to load a `state_dict` into. The
    input and the output are those of `QuantizedLinear`.

    Args:
        in_features: the width of the input.
        out_features: the number of weight rows. A gated `act_method` halves the output width.
        bias: whether the layer has a bias, `[out_features]` in float32.
        device: the device of the buffers.
        dtype: the float dtype of `weight`, and of the output for a `Quantized` input.
        act_method: any activation of `fused_bias_act`.
        quant: how to quantize the output, or None for a float output.

    Example:
        >>> layer = Int8Linear(16, 8)
        >>> _ = layer.load_state_dict(Int8Linear.from_linear(nn.Linear(16, 8)).state_dict())
        >>> layer(torch.randn(2, 16)).shape
        torch.Size([2, 8])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        act_method: str = "identity",
        quant: Quant | None = None,
    ) -> None:
        sizes = in_features, out_features
        super().__init__(*sizes, bias, device, dtype, act_method=act_method, quant=quant)
        self._is_padded = any(size % WIDTH_MULTIPLE for size in sizes)

    @staticmethod
    def _make_specs(
        scheme: LinearScheme, n_in: int, n_out: int, dtype: torch.dtype
    ) -> dict[str, TensorSpec]:
        padded = TensorSpec([size + -size % WIDTH_MULTIPLE for size in (n_out, n_in)], torch.int8)
        vector = TensorSpec((n_out,), torch.float32)
        return {"weight": padded, "weight_scales": vector, "bias": vector}

    def _get_operands(self) -> tuple[Any, ...]:
        buffers: Any = self._buffers
        qdata, bias = buffers.get("weight"), buffers.get("bias")
        if self._is_padded:
            qdata = qdata[: self.out_features, : self.in_features]
        bias = self._parameters.get("bias") if bias is None else bias
        return qdata, buffers.get("weight_scales"), None, bias

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        # A loader compares the shape of this attribute with that of the padded, stored tensor.
        is_unloaded = self._is_padded and self.quantized_weight.is_meta
        return self.quantized_weight if is_unloaded else super().weight

    @classmethod
    def from_linear(  # type: ignore[override]
        cls,
        linear: nn.Module,
        calibration: Tensor | None = None,
        *,
        alpha: float | None = None,
        act_method: str = "identity",
        quant: Quant | None = None,
    ) -> "Int8Linear":
        """Quantize a float linear layer to int8, without modifying it.

        Args:
            linear: an `nn.Linear` or a Hugging Face `Conv1D`.
            calibration: float sample inputs, `[..., in_features]`, or the absmax of each feature,
                `[in_features]`. If given, SmoothQuant moves activation outliers into the weight.
            alpha: SmoothQuant's migration strength, from 0 to 1; 0.5 by default. It requires
                `calibration`.
            act_method: any activation of `fused_bias_act`.
            quant: how to quantize the output, or None for a float output.

        Returns:
            A new layer on the device of `linear`.

        Example:
            >>> x = torch.randn(32, 16)
            >>> Int8Linear.from_linear(nn.Linear(16, 8), x, act_method="gelu")(x).shape
            torch.Size([32, 8])
        """
        check_is_only_linear(linear, cls.__name__)
        return cls._quantize_linear(linear, calibration, alpha, act_method=act_method, quant=quant)
