"""Static assertions on the public functions' return types. `make lint` runs mypy on this file."""

from typing import assert_type

from torch import Tensor

import triton_ops
from triton_ops import NormWithStats, Quant, Quantized


def check_return_types(x: Tensor, quant: Quant) -> None:
    assert_type(triton_ops.fused_bias_act(x), Tensor)
    assert_type(triton_ops.gated_act(x, x, quant=quant), Quantized)
    assert_type(triton_ops.layer_norm(x, [8], quant=quant), Quantized)
    assert_type(triton_ops.rms_norm(x, 8), Tensor)
    assert_type(triton_ops.add_rms_norm(x, None, 8), tuple[Tensor, Tensor])
    assert_type(triton_ops.add_layer_norm(x, x, 8, quant=quant), tuple[Quantized, Tensor])
    assert_type(triton_ops.layer_norm_with_stats(x), NormWithStats)
    assert_type(triton_ops.fused_elemwise_activation(x, x, ["relu", "elementwise_add"]), Tensor)
