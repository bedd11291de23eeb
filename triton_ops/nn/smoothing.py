"""SmoothQuant: moves the outliers of a layer's input features into its weight."""

import torch
from torch import Tensor

from ..checks import FLOATS, check_number, check_shape, check_tensor


def compute_smoothing_factors(weight: Tensor, calibration: Tensor, alpha: float) -> Tensor:
    """Return the factors that divide the input features and multiply the columns of `weight`."""
    check_tensor("calibration", calibration, FLOATS)
    check_shape("calibration", calibration, (*calibration.shape[:-1], weight.shape[1]))
    if not 0 <= check_number("alpha", alpha) <= 1:
        raise ValueError(f"alpha must be from 0 to 1, got {alpha}")
    if calibration.numel() == 0 or not calibration.isfinite().all():
        raise ValueError("calibration must have at least one row, and only finite values")
    input_absmax = calibration.reshape(-1, weight.shape[1]).abs().amax(0).to(weight)
    if not input_absmax.any() or not weight.any():
        return torch.ones_like(input_absmax)
    # The lower bound avoids amplifying a feature that was near zero during calibration.
    absmaxes = input_absmax, weight.abs().amax(0)
    input_absmax, weight_absmax = (t.clamp(min=t[t > 0].median() / 8) for t in absmaxes)
    factors = input_absmax**alpha / weight_absmax ** (1 - alpha)
    return factors / factors.median()
