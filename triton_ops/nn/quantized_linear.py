"""A linear layer with a frozen, quantized weight."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..checks import FLOATS, check_choice, check_shape, check_tensor
from ..epilogue.quant_spec import Quant, Quantized, get_quant_attributes
from ..ops.dequantize.api import dequantize
from ..ops.linear.api import NO_UP_WEIGHT, call_linear, get_result_dtype
from ..ops.linear.arguments import MAX_IN_FEATURES, Attributes, Weight
from ..ops.linear.reference import dequantize_weight
from ..reference.activations import ALL_NAMES, GATED
from ..runtime.precision import get_compute_dtype
from ..runtime.specs import TensorSpec
from . import quantized_state as state
from .dequantized_weight import READ_ONLY_MESSAGE, DequantizedWeight
from .float_layers import check_is_only_linear, get_linear_weight
from .schemes import SCHEMES, LinearScheme, find_scheme
from .shared_input import SharedInput
from .smoothing import compute_smoothing_factors
from .weight_rounding import PackedWeight, round_weight


class QuantizedLinear(nn.Linear):
    """`act(x @ weight.T + bias)` with a frozen, quantized weight.

    For a small number of rows, one kernel does all of this and reads the weight once. Create a
    layer with `from_linear`. The constructor creates one to load a `state_dict` into.

    The input, `[..., in_features]`, is a float tensor or, for a scheme with 8-bit activations, a
    `Quantized` of that dtype. The output, `[..., result_features]`, is a `Quantized` if `quant` is
    set. Otherwise it has the input's dtype, or the module's for a `Quantized`, or autocast's, and
    it is differentiable with respect to a float input.

    Args:
        in_features: the width of the input.
        out_features: the number of weight rows.
        bias: whether the layer has a bias, `[out_features]`.
        device: the device of the buffers.
        dtype: the float dtype of the scales, the bias and `weight`.
        scheme, group_size, act_method, quant: as in `from_linear`.

    Attributes:
        weight: the dequantized weight, which is read-only.
        quantized_weight: the stored tensor.
        result_features: the output width: `out_features`, halved by a gated `act_method`.

    Example:
        >>> saved = QuantizedLinear.from_linear(nn.Linear(128, 8), "w4a16").state_dict()
        >>> layer = QuantizedLinear(128, 8, scheme="w4a16")
        >>> _ = layer.load_state_dict(saved)
        >>> layer(torch.randn(2, 128)).shape
        torch.Size([2, 8])
    """

    input_smooth: Tensor | None
    output_smooth: Tensor | None
    output_scales: Tensor | None
    act_code: Tensor | None  # the name of the activation that the weight was saved for, in ASCII
    # Whether the `state_dict` has only the keys that compressed-tensors stores.
    has_compressed_tensors_format = False
    _is_hf_initialized = True  # transformers initializes any `nn.Linear` that lacks this attribute

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: str | LinearScheme = "w8a8",
        group_size: int | None = None,
        act_method: str = "identity",
        quant: Quant | None = None,
    ) -> None:
        scheme, dtype = find_scheme(scheme, group_size), dtype or torch.get_default_dtype()
        check_choice("act_method", act_method, ALL_NAMES)
        if not 0 < in_features <= MAX_IN_FEATURES or out_features <= 0:
            raise ValueError(
                f"in_features must be 1 to {MAX_IN_FEATURES} and out_features positive, "
                f"got {in_features} and {out_features}"
            )
        if reason := scheme.get_validation_error(in_features):
            raise ValueError(f"the layer cannot be quantized, since {reason}; set group_size")
        if quant is not None:
            get_quant_attributes(quant)  # checks its type
        specs = self._make_specs(scheme, in_features, out_features, dtype)
        if not bias:
            del specs["bias"]
        nn.Module.__init__(self)  # `nn.Linear` would allocate float parameters
        self.in_features, self.out_features, self.act_method = in_features, out_features, act_method
        self.result_features = out_features // (2 if act_method in GATED else 1)
        self.scheme, self.dtype, self._qdata_name = scheme, dtype, scheme.qdata_name
        self._buffers = state.make_buffers(self, specs, quant.scales if quant else None, device)
        self.quant = quant and dataclasses.replace(quant, scales=None)  # the scales are a buffer
        block = (scheme.block_rows, scheme.group_size) if scheme.block_rows > 1 else (0, 0)
        self._options = (scheme.bits, *block, scheme.quantizes_input, scheme.input_group)

    @staticmethod
    def _make_specs(
        scheme: LinearScheme, n_in: int, n_out: int, dtype: torch.dtype
    ) -> dict[str, TensorSpec]:
        return {**scheme.make_specs(n_in, n_out, dtype), "bias": TensorSpec((n_out,), dtype)}

    def _get_operands(self) -> tuple[Any, ...]:
        """Return the fields of `Weight`. `get` is faster than indexing `Buffers`, or attributes."""
        buffers = self._buffers
        if (bias := buffers.get("bias")) is None:
            bias = self._parameters.get("bias")
        qdata = buffers.get(self._qdata_name)
        return qdata, buffers.get("weight_scale"), buffers.get("weight_zero_point"), bias

    @property
    def quantized_weight(self) -> Tensor:
        """The tensor that the `state_dict` stores as "weight" or "weight_packed"."""
        return self._buffers[self._qdata_name]  # type: ignore[return-value]

    @property
    def device(self) -> torch.device:
        return self.quantized_weight.device

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The float weight, `[out_features, in_features]`, dequantized only when it is read."""
        _, scales, zero_points, _ = self._get_operands()
        operands = (scales, zero_points, self._buffers["input_smooth"])
        n_out, n_in, dtype = self.out_features, self.in_features, self.dtype
        attributes = Attributes("identity", dtype, *self._options)
        n_columns = self.quantized_weight.shape[1] if self.scheme.is_packed else n_in

        def dequantize_qdata(qdata: Tensor) -> Tensor:
            scales, zero_points, smooth = (t if t is None else t.to(qdata.device) for t in operands)
            stored = Weight(qdata[:n_out, :n_columns], scales, zero_points)  # without padding
            weight = dequantize_weight(stored, n_in, attributes, get_compute_dtype(dtype))
            return (weight if smooth is None else weight * smooth).to(dtype).contiguous()

        if torch.compiler.is_compiling():
            return dequantize_qdata(self.quantized_weight)
        metadata = torch.empty(n_out, n_in, dtype=dtype, device="meta")
        return DequantizedWeight(self.quantized_weight, dequantize_qdata, metadata)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Module,
        scheme: str | LinearScheme = "w8a8",
        calibration: Tensor | None = None,
        *,
        alpha: float | None = None,
        group_size: int | None = None,
        act_method: str = "identity",
        quant: Quant | None = None,
    ) -> "QuantizedLinear":
        """Quantize a float linear layer, without modifying it.

        Args:
            linear: an `nn.Linear` or a Hugging Face `Conv1D`.
            scheme: "w8a8" or "fp8", which quantize the input per token, or "w8a16", "w4a16" or
                "w4a16_asym", which has a zero point for each group.
            calibration: float sample inputs, `[..., in_features]`, or the absmax of each feature,
                `[in_features]`. If given, SmoothQuant moves activation outliers into the weight.
            alpha: SmoothQuant's migration strength, from 0 to 1; 0.5 by default. It requires
                `calibration`.
            group_size: the number of input features per weight scale. The default is 128 for
                4 bits and `in_features` for "w8a16". The other schemes do not accept it.
            act_method: any activation of `fused_bias_act`.
            quant: how to quantize the output, or None for a float output.

        Returns:
            A new layer with the device and the dtype of `linear`.

        Example:
            >>> layer = QuantizedLinear.from_linear(nn.Linear(128, 8), "w4a16", group_size=32)
            >>> layer.weight_scale.shape, layer(torch.randn(2, 128)).shape
            (torch.Size([8, 4]), torch.Size([2, 8]))
        """
        options = {"scheme": scheme, "group_size": group_size, "act_method": act_method}
        check_is_only_linear(linear, cls.__name__)
        return cls._quantize_linear(linear, calibration, alpha, None, quant=quant, **options)

    @classmethod
    @torch.no_grad()
    def _quantize_linear(
        cls,
        linear: Any,
        calibration: Any = None,
        alpha: float | None = None,
        packed: PackedWeight | None = None,
        **options: Any,
    ) -> Self:
        """Return a new layer for the weight and bias of `linear`, whatever its `forward` does."""
        if alpha is not None and calibration is None:
            raise ValueError(f"alpha requires calibration, got alpha={alpha}, calibration=None")
        weight = get_linear_weight(linear)
        n_out, n_in = weight.shape
        layer = cls(n_in, n_out, linear.bias is not None, weight.device, weight.dtype, **options)
        layer.input_smooth = layer.output_smooth = None
        if calibration is not None:
            alpha = 0.5 if alpha is None else alpha
            factors = compute_smoothing_factors(weight.float(), calibration, alpha)
            weight, layer.input_smooth = weight * factors, 1 / factors
        state.mark_scales_loaded(layer._buffers)
        *buffers, bias = layer._get_operands()
        packed = packed or round_weight(weight, layer.scheme, buffers[1].dtype).pack(layer.scheme)
        for buffer, values in zip(buffers, packed, strict=True):
            if values is not None:
                buffer.copy_(values.view(buffer.shape))
        if bias is not None:
            bias.copy_(linear.bias)
            bias._is_hf_initialized = True
        return layer

    def _use_compressed_tensors_format(self) -> None:
        self.has_compressed_tensors_format = True
        self.input_smooth = self.output_smooth = self.act_code = None
        if self.scheme.is_packed:
            shape = torch.tensor([self.out_features, self.in_features], device=self.device)
            self.register_buffer("weight_shape", shape)

    def feed(self, following: "QuantizedLinear") -> nn.Sequential:
        """Chain this layer to `following`, with a quantized tensor between them.

        This sets `self.quant` if it is None. The input smoothing of `following` moves into this
        layer's epilogue, unless static scales have fixed the output range. In that move the layers
        are copied, sharing their buffers, so each original stays correct alone or in another chain.

        Args:
            following: a layer with 8-bit activations, whose `in_features` equals this layer's
                `result_features`.

        Returns:
            An `nn.Sequential` of the two layers, or of their copies.

        Example:
            >>> up = QuantizedLinear.from_linear(nn.Linear(16, 64), act_method="swiglu")
            >>> mlp = up.feed(QuantizedLinear.from_linear(nn.Linear(32, 16)))
            >>> mlp(torch.randn(2, 16)).shape
            torch.Size([2, 16])
        """
        expected, actual = self.result_features, following.in_features
        if actual != expected:
            raise ValueError(f"following must have {expected} in_features, got {actual}")
        if not following.scheme.quantizes_input:
            raise ValueError(f"following must have 8-bit activations, got {following.scheme}")
        is_smoothed = state.changes_values(following.input_smooth)
        if is_smoothed and state.changes_values(self.output_smooth):
            raise ValueError("following is smoothed, but this layer already has an output_smooth")
        self.quant = self.quant or Quant(following.scheme.dtype)
        if not is_smoothed or self.output_scales is not None:
            return nn.Sequential(self, following)
        shared = {id(buffer): buffer for buffer in (*self.buffers(), *following.buffers())}
        producer, consumer = (copy.deepcopy(layer, dict(shared)) for layer in (self, following))
        producer.output_smooth, consumer.input_smooth = following.input_smooth, None
        return nn.Sequential(producer, consumer)

    def forward(self, input: Tensor | Quantized | None = None, *, x: Any = None) -> Any:
        """Apply the layer to `input`, `[..., in_features]`. `x` is `Conv1D`'s name for it."""
        if x is None:
            x = input
        if type(x) is not Tensor:
            if type(x) is SharedInput and (result := x.take_result(self)) is not None:
                return result
            if isinstance(x, torch.fx.Proxy):  # a leaf, like `nn.Linear`
                tracer: Any = x.tracer
                return tracer.create_proxy("call_module", tracer.path_of_module(self), (x,), {})
        return self.forward_with_activation(x, self.act_method)

    def has_no_epilogue(self) -> bool:
        """Return whether the layer is only a matmul and a bias, so an activation can be fused."""
        has_epilogue = self.quant is not None or self._buffers.get("output_smooth") is not None
        return self.act_method == "identity" and not has_epilogue

    def can_fuse_with(self, up: "QuantizedLinear") -> bool:
        """Return whether `forward_with_activation` can compute `up` in this layer's kernel."""
        if self.scheme != up.scheme or self.out_features != up.out_features:
            return False
        smoothing = self._buffers.get("input_smooth"), up._buffers.get("input_smooth")
        if smoothing[0] is not None or smoothing[1] is not None:
            return False
        metadata, up_metadata = [
            [t is not None and (t.dtype, t.device) for t in layer._get_operands()[1:]]
            for layer in (self, up)
        ]
        return metadata == up_metadata and not self.scheme.has_input_scale

    def forward_with_activation(
        self, x: Any, act_method: str, up: "QuantizedLinear | None" = None
    ) -> Any:
        """Return the output for `x` with `act_method`, times `up(x)` if given, in one kernel."""
        buffers, x_scales, dtype = self._buffers, None, None
        input_smooth = buffers.get("input_smooth")
        if type(x) is SharedInput:
            x = x.value
        if isinstance(x, Quantized):
            (x, x_scales), dtype = x, self.dtype
            if input_smooth is not None:  # `x` was quantized without the smoothing factors
                x, x_scales = dequantize(x, x_scales), None
        if not isinstance(x, Tensor) or not x.ndim or x.shape[-1] != self.in_features:
            check_tensor("x", x, (*FLOATS, self.scheme.dtype))
            check_shape("x", x, (*x.shape[:-1], self.in_features))
        quant = self.quant
        if quant is not None and buffers["output_scales"] is not None:
            quant = dataclasses.replace(quant, scales=buffers["output_scales"])
        tensors = (
            x, *self._get_operands(), *(NO_UP_WEIGHT if up is None else up._get_operands()),
            buffers.get("output_smooth"), x_scales, buffers.get("input_scale"), input_smooth,
        )  # fmt: skip
        return call_linear(tensors, (act_method, get_result_dtype(x, dtype), *self._options), quant)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the buffers but keep their dtypes, since a cast would round the scales.

        `.half()` and similar methods change only the output dtype.
        """

        def keep_dtype(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        state.mark_scales_loaded(self._buffers)
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        return super()._apply(keep_dtype, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        """A loader may assign the stored tensor to `weight`, and PEFT assigns `weight` itself."""
        if name != "weight":
            super().__setattr__(name, value)
        elif not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
            raise RuntimeError(READ_ONLY_MESSAGE)
        elif not isinstance(value, DequantizedWeight):
            self.register_buffer(name, value)
        elif not value.is_same_weight(self.weight):
            raise RuntimeError(READ_ONLY_MESSAGE)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Validate and register the buffer `name`. Attribute assignment also calls this."""
        if tensor is not None:
            state.check_buffer(self, name, tensor)
            is_smoothing = name in state.SMOOTHING_NAMES and not tensor.is_meta
            if is_smoothing and not state.changes_values(tensor):
                tensor = None
        super().register_buffer(name, tensor, persistent)
        state.sort_buffers(self._buffers)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if self.has_compressed_tensors_format else state.SMOOTHING_NAMES:
            if self._buffers[name] is None:
                destination[prefix + name] = state.make_default_buffer(self, name).to(self.device)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Load all buffers, or raise and leave the layer unchanged."""
        saved = state.read_state_dict(self, state_dict, prefix)
        for name in saved.keys() & {"weight_scale", "bias"}:  # which a narrower dtype would round
            buffer = getattr(self, name)
            self._buffers[name] = buffer.to(torch.promote_types(buffer.dtype, saved[name].dtype))
        smoothing_names = saved.keys() & state.SMOOTHING_NAMES
        for name in smoothing_names:  # new tensors, since `feed` may have shared the old ones
            self._buffers[name] = state.make_default_buffer(self, name).to(self.device)
        state_dict = {**state_dict, **{prefix + name: tensor for name, tensor in saved.items()}}
        super()._load_from_state_dict(state_dict, prefix, *args)
        for name in smoothing_names:
            self.register_buffer(name, self._buffers[name])

    def extra_repr(self) -> str:
        names = {scheme: repr(name) for name, scheme in SCHEMES.items()}
        return (
            f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, "
            f"scheme={names.get(self.scheme, self.scheme)}, act_method={self.act_method!r}, "
            f"quant={self.quant}"
        )
