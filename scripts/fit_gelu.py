"""Fit the polynomial in `triton_ops/kernels/activations.py` for the fast gelu, and print it.

gelu(x) = max(x, 0) - |x| * Q(|x|), where Q is the upper tail of the normal distribution.
log2(Q) is nearly a parabola, so a short polynomial and one exp2 replace erf.
"""

import torch

DEGREE = 5
ABSOLUTE_BOUND = 1e-6
RELATIVE_BOUND = 2.0**-11  # half of float16's eps; the final rounding takes the other half


def fit_polynomial() -> tuple[list[float], float]:
    """Return the coefficients, constant first, and the maximum error as a fraction of the bound."""
    abs_x = torch.linspace(1e-3, 7, 7000, dtype=torch.float64)
    tail = torch.special.ndtr(-abs_x)
    # Negative inputs set the tolerance, since their whole value is the tail term. Capping the error
    # of Q itself keeps the derivative, which uses Q directly, as accurate as the value.
    tolerance = (RELATIVE_BOUND * tail + ABSOLUTE_BOUND / abs_x).clamp(max=1e-5)
    scale = tail * torch.log(torch.tensor(2.0)) / tolerance
    # The constant is pinned to log2(1/2), so that tiny inputs give exactly x / 2.
    powers = abs_x[:, None] ** torch.arange(1, DEGREE + 1) * scale[:, None]
    target = (torch.log2(tail) + 1) * scale

    # Lawson's algorithm: least squares, reweighted by the error, converges to the minimax fit.
    weights = torch.ones_like(abs_x)
    for _ in range(500):
        factors = weights.sqrt()[:, None]
        solution = torch.linalg.lstsq(powers * factors, target[:, None] * factors).solution[:, 0]
        error = (powers @ solution - target).abs()
        weights = weights * error / (weights * error).sum()
    return [-1.0, *solution.tolist()], error.max().item()


if __name__ == "__main__":
    coefficients, max_error = fit_polynomial()
    for power, coefficient in enumerate(coefficients):
        print(f"a^{power}: {coefficient:.9g}")
    print(f"maximum error: {max_error:.2f} of the bound")
