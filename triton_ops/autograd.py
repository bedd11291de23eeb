"""The `torch.autograd.Function` of each operator. `help` shows the signature of its `apply`."""

from .ops.bias_act.api import BIAS_ACT, GATED_ACT
from .ops.cross_entropy.api import CROSS_ENTROPY, LINEAR_CROSS_ENTROPY
from .ops.dequantize.api import CHANNEL_WISE, DEQUANTIZE, MAX_ABS
from .ops.elementwise.api import FUSED_ELEMWISE
from .ops.norm.dispatchers import ADD_NORM, NORM, WITH_STATS
from .ops.quantize.api import FAKE_QUANTIZE
from .ops.rotary.api import ROTARY_EMBEDDING
from .ops.scale.api import SCALE

AddNorm = ADD_NORM.function
CrossEntropy = CROSS_ENTROPY.function
Dequantize = DEQUANTIZE.function
FakeChannelWiseDequantizeMaxAbs = CHANNEL_WISE.function
FakeDequantizeMaxAbs = MAX_ABS.function
FakeQuantize = FAKE_QUANTIZE.function
FusedBiasAct = BIAS_ACT.function
FusedElemwiseActivation = FUSED_ELEMWISE.function
GatedAct = GATED_ACT.function
LayerNormWithStats = WITH_STATS.function
LinearCrossEntropy = LINEAR_CROSS_ENTROPY.function
Norm = NORM.function
RotaryEmbedding = ROTARY_EMBEDDING.function
Scale = SCALE.function

__all__ = [
    "AddNorm", "CrossEntropy", "Dequantize", "FakeChannelWiseDequantizeMaxAbs",
    "FakeDequantizeMaxAbs", "FakeQuantize", "FusedBiasAct", "FusedElemwiseActivation", "GatedAct",
    "LayerNormWithStats", "LinearCrossEntropy", "Norm", "RotaryEmbedding", "Scale",
]  # fmt: skip
