"""The public names for defining a pointwise operator outside the package.

`docs/examples/soft_cap.py` is a complete example.
"""

from .dispatch.dispatcher import Dispatcher as Router
from .dispatch.schema import Fields
from .kernels.activations import gelu, gelu_tanh, quick_gelu, relu, relu2, sigmoid, silu, tanh
from .pointwise.operator import PointwiseOperator

__all__ = [
    "Fields",
    "PointwiseOperator",
    "Router",
    "gelu",
    "gelu_tanh",
    "quick_gelu",
    "relu",
    "relu2",
    "sigmoid",
    "silu",
    "tanh",
]
