"""Module versions of the norms, `cross_entropy` and `fused_bias_act`."""

import torch
from torch import Tensor, nn

from ..backends import compiler_traces_reference
from ..checks import check_choice
from ..ops.bias_act.api import fused_bias_act
from ..ops.cross_entropy.api import cross_entropy
from ..ops.norm.api import layer_norm, rms_norm
from ..reference.activations import ALL_NAMES
from .compatibility import is_supported_input

torch.fx.wrap("fused_bias_act")  # `torch.fx` then records the call as one node
torch.fx.wrap("cross_entropy")


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on the fused kernel, with the same arguments and `state_dict`.

    It maps a float tensor, `[..., *normalized_shape]`, to one of the same shape. An input that the
    kernel does not support, such as a nested tensor, runs PyTorch's implementation.

    Args:
        normalized_shape: the trailing dimensions to normalize over.
        eps: added to the variance.
        elementwise_affine: whether to learn a `weight` of shape `normalized_shape`.
        bias: whether to also learn a `bias` of that shape.
        device, dtype: those of the parameters.

    Example:
        >>> LayerNorm(8)(torch.randn(2, 8)).shape
        torch.Size([2, 8])
    """

    def forward(self, input: Tensor) -> Tensor:
        if compiler_traces_reference() or not is_supported_input(input):
            return super().forward(input)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` on the fused kernel, with the same arguments and `state_dict`.

    It maps a float tensor, `[..., *normalized_shape]`, to one of the same shape. An input that the
    kernel does not support, such as a nested tensor, runs PyTorch's implementation.

    Args:
        normalized_shape: the trailing dimensions to normalize over.
        eps: added to the mean square. None selects the same default as in `rms_norm`.
        elementwise_affine: whether to learn a `weight` of shape `normalized_shape`.
        device, dtype: those of the parameter.

    Example:
        >>> RMSNorm(8)(torch.randn(2, 8)).shape
        torch.Size([2, 8])
    """

    def forward(self, x: Tensor) -> Tensor:
        if compiler_traces_reference() or not is_supported_input(x):
            return super().forward(x)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on the fused kernels, with the same arguments and `state_dict`.

    It takes the `input` and `target` of `cross_entropy`, and its loss is float32 for 16-bit logits.

    Args:
        weight, ignore_index, reduction, label_smoothing: as in `cross_entropy`.

    Example:
        >>> CrossEntropyLoss(reduction="none")(torch.randn(2, 8), torch.tensor([0, 7])).shape
        torch.Size([2])
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class BiasAct(nn.Module):
    """`act(x + bias)` with a learned bias, for use after a linear layer that has none.

    It maps a float tensor, `[..., num_features]`, to one of the same shape. A gated `act_method`
    halves the last dimension.

    Args:
        num_features: the width of the input and of `bias`, which is initialized to zeros.
        act_method: any activation of `fused_bias_act`.
        device, dtype: those of `bias`.

    Example:
        >>> BiasAct(8, "swiglu")(torch.randn(2, 8)).shape
        torch.Size([2, 4])
    """

    def __init__(
        self,
        num_features: int,
        act_method: str = "gelu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("act_method", act_method, ALL_NAMES)
        self.act_method = act_method
        self.bias = nn.Parameter(torch.zeros(num_features, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        """Set `bias` to zeros."""
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return fused_bias_act(x, self.bias, act_method=self.act_method)

    def extra_repr(self) -> str:
        return f"{len(self.bias)}, act_method={self.act_method!r}"
