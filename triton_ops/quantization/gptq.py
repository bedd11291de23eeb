"""GPTQ with upstream error correction: the calibrated rounding of one layer's weight.

X has the layer's inputs in the model whose earlier layers are quantized, and X0 has them in the
float model. The rounded weight Q should minimize |X @ Q.T - X0 @ W.T|:

1. H is X.T @ X plus a diagonal damping term, which grows as tokens get scarce, against overfitting.
2. Ridge regression gives the best float weight, T = W + W @ (X0 - X).T @ X @ inv(H). What remains
   to minimize is trace((T - Q) @ H @ (T - Q).T).
3. Each group gets the scale that minimizes the rounding error of T, weighted by the diagonal of H.
4. The columns are rounded in descending order of that diagonal, each one compensating for the
   errors of those before it (Frantar et al., 2022). The groups keep their consecutive columns.
"""

import torch
from torch import Tensor

from ..nn.schemes import LinearScheme
from ..nn.weight_rounding import RoundedWeight, round_scales, split_groups

_MIN_DAMPING = 0.01  # of the Hessian's mean diagonal
_SCALE_RATIOS = [1.05 - 0.025 * step for step in range(15)]  # of the scale that clips nothing
_BLOCK_COLUMNS = 64  # the number of columns whose compensation is one matmul


class InputStatistics:
    """The sums over a layer's calibration tokens that `round_with_gptq` needs, in float32."""

    def __init__(self, in_features: int, device: torch.device) -> None:
        self.hessian = torch.zeros(in_features, in_features, dtype=torch.float32, device=device)
        self.error_correlation = torch.zeros_like(self.hessian)  # (X0 - X).T @ X
        self.token_count = 0

    def add(self, x: Tensor, float_x: Tensor | None) -> None:
        """Add rows of X and the same rows of X0, `[n_tokens, in_features]`, if those are known."""
        x = x.to(self.hessian)
        self.hessian.addmm_(x.T, x)
        if float_x is not None:
            self.error_correlation.addmm_((float_x.to(x) - x).T, x)
        self.token_count += len(x)


def round_with_gptq(
    weight: Tensor, statistics: InputStatistics, scheme: LinearScheme
) -> RoundedWeight | None:
    """Round `weight`, `[out_features, in_features]`, or return None for unusable `statistics`."""
    energy = statistics.hessian.diagonal()
    damping = _MIN_DAMPING * energy.mean() + energy * (len(energy) / statistics.token_count)
    # With ascending energy, the lower Cholesky factor has the compensation of descending rounding.
    order = energy.argsort(stable=True)
    hessian = statistics.hessian[order[:, None], order]
    hessian.diagonal().add_(damping[order])
    factor, error_code = torch.linalg.cholesky_ex(hessian)
    del hessian
    if error_code or not factor.isfinite().all():
        return None
    target = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    correlation = (target @ statistics.error_correlation)[:, order]
    target.index_add_(1, order, torch.cholesky_solve(correlation.T, factor).T)
    if not target.isfinite().all():
        return None
    scales, zero_points = _search_scales(target, energy + damping, scheme, weight.dtype)
    qdata = _round_columns(target, factor, order, scales.float(), zero_points, scheme.bits)
    return RoundedWeight(qdata, scales, zero_points.char() if scheme.has_zero_points else None)


def _search_scales(
    target: Tensor, importance: Tensor, scheme: LinearScheme, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return each group's best scale in `dtype`, and its zero point as a float."""
    groups, ranges = split_groups(target, scheme)
    importance = (importance / importance.max()).view(groups.shape[1:])
    unclipped = ranges.compute_scales(scheme.has_zero_points)

    def make_candidate(ratio: float | Tensor) -> tuple[Tensor, Tensor]:
        scales = round_scales(unclipped * ratio, dtype)
        if scheme.has_zero_points:
            return scales, ranges.compute_zero_points(scales)
        return scales, torch.zeros_like(unclipped)

    def compute_error(scales: Tensor, zero_points: Tensor) -> Tensor:
        steps = groups / scales
        rounded = steps.round().clamp_(ranges.qmin - zero_points, ranges.qmax - zero_points)
        error = rounded.sub_(steps).square_().mul_(importance).sum(2, keepdim=True)
        return error * (scales / unclipped).square()  # relative, so that it cannot underflow

    errors = torch.stack([compute_error(*make_candidate(ratio)) for ratio in _SCALE_RATIOS])
    scales, zero_points = make_candidate(errors.new_tensor(_SCALE_RATIOS)[errors.argmin(0)])
    return scales[..., 0], zero_points[..., 0]


def _round_columns(
    target: Tensor, factor: Tensor, order: Tensor, scales: Tensor, zero_points: Tensor, bits: int
) -> Tensor:
    """Round the columns `order[-1]` to `order[0]` of `target`, and return int8 values.

    With H = L @ L.T in that order, the objective is the sum over j of |(T - Q) @ L[:, j]| ** 2.
    Term j depends only on the columns from j on, so column j is rounded to minimize that term.
    """
    n_columns = target.shape[1]
    group_indices = (order // (n_columns // scales.shape[1])).tolist()
    group_scales, offsets = scales.T.contiguous(), zero_points.T.contiguous()
    lower, upper = -(2 ** (bits - 1)) - offsets, 2 ** (bits - 1) - 1 - offsets
    feedback = (factor / factor.diagonal()).T
    errors = target.T[order].contiguous()  # row j is T[:, j], and then (T - Q)[:, j]
    steps = errors.clone()  # row j is the compensated column, and then its multiple of the scale
    for stop in range(n_columns, 0, -_BLOCK_COLUMNS):
        start = max(0, stop - _BLOCK_COLUMNS)
        steps[start:stop].addmm_(feedback[start:stop, stop:], errors[stop:])
        for index in reversed(range(start, stop)):
            group, column = group_indices[index], steps[index]
            column.addmv_(errors[index + 1 : stop].T, feedback[index, index + 1 : stop])
            column.div_(group_scales[group]).round_().clamp_(lower[group], upper[group])
            errors[index].addcmul_(column, group_scales[group], value=-1)
    qdata = steps.add_(offsets[group_indices]).char()
    return qdata[order.argsort()].T.contiguous()
