"""The transformers quantizer behind `QuantizationConfig`.

The model keeps its float layers while it loads, so that transformers renames, splits, ties and
initializes its tensors as usual. Each weight is packed when it arrives, and a placeholder of one
element takes its position. The layers are converted at the end.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer

from ..nn.schemes import LinearScheme
from ..nn.weight_rounding import PackedWeight, round_weight
from .api import choose_schemes, finish_quantization, select_layers
from .conversion import quantize_layer
from .report import format_names, report_float_weights
from .selection import find_skip_reasons

METHOD = "triton_ops_streaming"


class _PackWeights(ConversionOps):
    def __init__(self, quantizer: "_StreamingQuantizer") -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {
            key: self.quantizer.pack_weight(key, value[0] if isinstance(value, list) else value)
            for key, value in input_dict.items()
        }


@register_quantizer(METHOD)
class _StreamingQuantizer(HfQuantizer):
    is_trainable = True

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.options = quantization_config
        self.pending: dict[str, tuple[Any, LinearScheme]] = {}  # by the key of the weight
        self.packed: dict[nn.Module, PackedWeight] = {}

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Reject offloading. transformers calls this again with the map that "auto" stands for."""
        if not isinstance(device_map, dict):
            return
        devices = {name: str(device) for name, device in device_map.items()}
        # Beside an accelerator, "cpu" means that the weights are copied in for each call.
        offload_targets = {"disk", "meta"} | ({"cpu"} if len({*devices.values()}) > 1 else set())
        if entries := [f"{n!r}: {d!r}" for n, d in devices.items() if d in offload_targets]:
            raise ValueError(
                "QuantizationConfig does not support a device_map that offloads, got "
                f"{format_names(entries)}; load the model with device_map='cpu', save it, and "
                "pass this device_map to load_quantized"
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.schemes = choose_schemes(model, self.options.scheme, self.options.group_size)
        reasons = find_skip_reasons(model, self.schemes, self.options.skip)
        if None not in reasons.values():
            report_float_weights(model, self.schemes, reasons)  # which raises
        tied_keys = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        for name, scheme in self.schemes.items():
            layer, key = model.get_submodule(name), f"{name}.weight"
            # transformers would load a pending weight in the default dtype, not in its own.
            has_default_dtype = layer.weight.dtype == torch.get_default_dtype()
            if not reasons[name] and key not in tied_keys and has_default_dtype:
                self.pending[key] = layer, scheme

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.pending

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name not in self.pending:
            return param.element_size()
        scheme = self.pending[param_name][1]
        return scheme.bits / 8 + (param.element_size() + 1) / (scheme.group_size or torch.inf)

    def get_quantize_ops(self) -> ConversionOps:
        return _PackWeights(self)

    def pack_weight(self, key: str, value: Tensor) -> Tensor:
        """Return what to assign to the parameter `key` instead of the loaded `value`."""
        if key not in self.pending:
            return value
        layer, scheme = self.pending.pop(key)
        if type(layer.weight) is not nn.Parameter or value.shape != layer.weight.shape:
            return value  # it is sharded, or transformers reports the mismatch
        weight = value if isinstance(layer, nn.Linear) else value.T
        self.packed[layer] = round_weight(weight, scheme, weight.dtype).pack(scheme)
        return value.new_full((), torch.nan).expand(value.shape)

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        """Convert the layers, and leave a model that has no trace of this quantizer."""
        del model.hf_quantizer, model.quantization_method, model.is_quantized
        vars(model.config).pop("quantization_config", None)
        self.pending.clear()
        for layer, scheme in select_layers(model, self.schemes, self.options.skip).items():
            quantize_layer(layer, scheme, self.packed.pop(layer, None))
        if names := [name for name, module in model.named_modules() if module in self.packed]:
            raise ValueError(f"{format_names(names)} must stay in float; add them to skip")
        finish_quantization(model, self.schemes)
