"""Selects the config and the grid of the quantized matmul kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...epilogue.plan import Epilogue, make_encoding
from ...epilogue.quant_spec import get_quant_range
from ...internals import INTERPRETING
from ...kernels import activations
from ...reference.activations import GATED, get_base_name
from ...runtime import layouts
from ...runtime.config_types import MAX_SMALL_M, MatmulConfig, TiledConfig
from ...runtime.configs import TuningKey
from ...runtime.device import DeviceInfo
from ...runtime.launch import Launch, cdiv
from ...runtime.plans import Run
from ...runtime.row_tiling import get_register_limit
from ...runtime.runtime_args import RuntimeArgs, bucket_rows
from ...runtime.specs import TensorSpec
from . import arguments
from .arguments import E4M3, Attributes, Operands, get_input_quant_spec, get_weights
from .kernels import quantized_matmul
from .weight_plan import MAX_BLOCK_K, get_group_size, get_weight_layout

MIN_BLOCK_K = 32  # the minimum for tensor cores
MIN_AMD_TILE_ROWS = 16  # with fewer, Triton 3.6 uses no matrix cores, and may fail to compile
MAX_FUSED_GROUP_COLS = 128  # a program computes a whole group, so wider ones lower occupancy
MAX_RESIDENT_PROGRAMS, MAX_RESIDENT_WARPS = 4, 12  # per multiprocessor
NON_PIPELINE_BYTES = 4 * 1024  # a program's shared memory besides its pipeline buffers
MAX_QUANTIZED_TOKENS = 4  # every program reads all of them to compute their scales
MAX_EXACT_FP8_ROWS = 64  # up to this the matmul is memory-bound, so fp8 is multiplied as float16
KERNEL_OPERANDS = Operands._fields[:-2]  # without `input_scale` and `input_smooth`
PER_TENSOR_LAYOUT = layouts.Layout((0,), (0,))


class LinearCall(NamedTuple):
    """The call that is being planned. A plan must not capture it, as that retains its tensors."""

    device_info: DeviceInfo
    operands: Operands
    attributes: Attributes

    @property
    def max_rows(self) -> int:
        """The largest row count in the call's shape bucket."""
        return bucket_rows(math.prod(self.operands.x.shape[:-1]))

    @property
    def n_layers(self) -> int:
        is_gated = self.operands.up_weight is not None or self.attributes.act_method in GATED
        return 2 if is_gated else 1


def _get_group_sizes(call: LinearCall) -> tuple[int, int]:
    """Return the group sizes of the weight and of a quantized input; 0 means a single group."""
    scales, n_in = call.operands.x_scales, call.operands.x.shape[-1]
    n_groups = 1 if scales is None or scales.numel() == 1 else scales.shape[-1]
    input_size = n_in // n_groups if n_groups > 1 else 0
    return get_group_size(get_weights(call.operands)[0], n_in, call.attributes), input_size


def can_fuse_input_quantization(call: LinearCall) -> bool:
    """Return whether the matmul kernel can quantize the float input of `call` as it loads it."""
    spec = get_input_quant_spec(call.operands, call.attributes)
    is_per_token = spec is not None and spec.per == "token" and call.operands.input_smooth is None
    return is_per_token and call.max_rows <= MAX_QUANTIZED_TOKENS


def _choose_config(call: LinearCall, kernel: str, default_key: str) -> Any | None:
    """Return the config of `kernel`, or None if `call` is unsupported or exceeds its `max_rows`."""
    device_info, operands, attributes = call
    x, group_sizes = operands.x, _get_group_sizes(call)
    if (
        not device_info.has_tensor_cores
        or math.gcd(MAX_BLOCK_K, *group_sizes) < MIN_BLOCK_K
        or torch.float64 in (x.dtype, attributes.out_dtype)
    ):
        return None
    weight_dtype = str(operands.weight.dtype).removeprefix("torch.")
    granularity = "groups" if group_sizes[0] else "outputs"
    suffix = f"{weight_dtype} by {granularity} {attributes.act_method}"
    suffix += "" if operands.up_weight is None else " up"
    tuning_key = TuningKey(kernel, default_key, suffix, x.dtype, x.shape[-1], call.max_rows)
    config = device_info.get_config(tuning_key)
    return config if call.max_rows <= config.max_rows else None


def choose_small_m_config(call: LinearCall) -> MatmulConfig | None:
    """Return the config of the batched, small-M kernel, or None if that does not apply."""
    if call.max_rows > MAX_SMALL_M:
        return None
    return _choose_config(call, "linear_few_rows", f"{call.attributes.weight_bits}-bit")


def choose_tiled_config(call: LinearCall) -> TiledConfig | None:
    """Return the config of the tiled kernel, or None to use PyTorch's matmul."""
    default_key = f"w{call.attributes.weight_bits}a{16 if call.operands.x_scales is None else 8}"
    if call.operands.x.dtype == E4M3:
        # With group scales, the PyTorch path would dequantize both operands for a float matmul.
        uses_block_kernel = any(_get_group_sizes(call)) and call.device_info.arch == "sm_90"
        default_key = "fp8_block" if uses_block_kernel else "fp8"
    return _choose_config(call, "linear_tiled", default_key)


def _choose_dtypes(call: LinearCall) -> list[tl.dtype]:
    """Return the dtype that a float input is rounded to, and that of the tensor core operands."""
    (device_info, operands, attributes), x = call, call.operands.x
    rounded = attributes.out_dtype if attributes.out_dtype.itemsize == 2 else x.dtype
    if operands.x_scales is not None or attributes.quantizes_input:
        dot = rounded = torch.int8 if operands.weight.dtype == torch.int8 else torch.float16
    else:
        dot = torch.float16 if rounded == torch.float16 else torch.bfloat16
    if INTERPRETING and dot == torch.bfloat16:  # the interpreter multiplies bfloat16 as integers
        dot = torch.float32
    dtypes = [getattr(tl, str(dtype).removeprefix("torch.")) for dtype in (rounded, dot)]
    if x.dtype == E4M3 and device_info.supports_fp8_cast and call.max_rows > MAX_EXACT_FP8_ROWS:
        return [dtypes[0], tl.float8e4nv]
    return dtypes


def _build_constants(call: LinearCall) -> dict[str, Any]:
    """Return the kernel arguments that do not depend on the tiling."""
    device_info, operands, attributes = call
    x, x_scales, n_in = operands.x, operands.x_scales, operands.x.shape[-1]
    layout, *up_layout = [get_weight_layout(w, n_in, attributes) for w in get_weights(operands)]
    x_layout: Any = layouts.get_matrix_layout(x)
    group_size, input_group_size = _get_group_sizes(call)
    quant_spec = get_input_quant_spec(operands, attributes)
    input_dtype, dot_dtype = _choose_dtypes(call)
    is_scalar = x_scales is not None and x_scales.numel() == 1
    return {
        "x_layout": x_layout,
        "x_scales_layout": PER_TENSOR_LAYOUT if is_scalar else layouts.get_matrix_layout(x_scales),
        "smooth_axes": layouts.get_vector_axes(operands.smooth),
        "layout": layout,
        "bias_axes": layouts.get_vector_axes(operands.bias),
        "up_layout": up_layout[0] if up_layout else None,
        "up_bias_axes": layouts.get_vector_axes(operands.up_bias),
        "n_in": n_in,
        "n_cols": arguments.get_result_width(operands, attributes),
        "other_widths": None,
        "ACTIVATION": getattr(activations, get_base_name(attributes.act_method)),
        "FAST": attributes.out_dtype.itemsize == 2,
        "PACKED": attributes.act_method in GATED,
        "BITS": attributes.weight_bits,
        # Tensor cores accumulate fp8 with reduced precision, so add each K block's sum in float32.
        "SCALE_IN_LOOP": bool(group_size or input_group_size) or dot_dtype == tl.float8e4nv,
        "GROUP_SIZE": group_size,
        "INPUT_GROUP_SIZE": input_group_size,
        "ALIGN": math.gcd(16, *x_layout.rows[::2]),
        "BLOCK_K": math.gcd(MAX_BLOCK_K, group_size, input_group_size),
        "INPUT_QUANT": quant_spec and make_encoding(device_info, get_quant_range(quant_spec)),
        "N_TOKENS": call.max_rows if quant_spec else 0,
        "INPUT_DTYPE": input_dtype,
        "DOT_DTYPE": dot_dtype,
    }


class _Tiling(NamedTuple):
    rows: int
    cols: int
    num_warps: int
    n_stages: int = 1
    is_batched: bool = False
    n_splits: int = 1  # of K, in split-K's first launch
    n_reduced_splits: int = 0  # in its second launch


def _count_col_tiles(constants: dict[str, Any], tile_cols: int, epilogue: Epilogue) -> int:
    program_cols = tile_cols if epilogue.fits_tiles(tile_cols) else epilogue.dynamic_group_size
    widths = constants["n_cols"], *(constants["other_widths"] or ())
    return sum(cdiv(width, program_cols) for width in widths)


def _build_launch(
    call: LinearCall, constants: dict[str, Any], epilogue: Epilogue, tiling: _Tiling
) -> Launch:
    n_rows, fits_tile = math.prod(call.operands.x.shape[:-1]), epilogue.fits_tiles(tiling.cols)
    n_in, n_cols = constants["n_in"], constants["n_cols"]
    n_col_tiles = _count_col_tiles(constants, tiling.cols, epilogue)
    n_k_blocks, ptx_unit = (tiling.num_warps, "word") if tiling.is_batched else (1, "pair")
    # A plane has a quarter of a K block, and a 16-bit `tl.dot` needs at least 16 input features.
    has_planes = tiling.is_batched and constants["BITS"] == 4 and constants["BLOCK_K"] >= 64
    x = call.operands.x
    loads_int64 = has_planes and x.itemsize == 2 and n_in % 4 == 0 and _has_aligned_rows(x)

    def compute_sizes(runtime_args: RuntimeArgs) -> dict[str, int]:
        n_row_tiles = cdiv(rows := runtime_args.scale_count(n_rows), tiling.rows)
        return {"n_programs": n_row_tiles * n_col_tiles, "n_rows": rows, "n_row_tiles": n_row_tiles}

    return Launch(
        quantized_matmul,
        compute_sizes,
        tiling.num_warps,
        get_register_limit(tiling.num_warps, uses_few_registers=False)
        if tiling.is_batched
        else None,
        grid_y=tiling.n_splits,
        n_iterations=cdiv(n_in, n_k_blocks * constants["BLOCK_K"] * tiling.n_splits),
        IS_BATCHED=tiling.is_batched,
        EVEN_K=n_in % (n_k_blocks * constants["BLOCK_K"]) == 0,
        N_K_BLOCKS=n_k_blocks,
        N_PLANES=4 if has_planes else 1,
        LOADS_INT64=loads_int64,
        N_STAGES=tiling.n_stages,
        TILES_PER_GROUP=0 if fits_tile else cdiv(epilogue.dynamic_group_size, tiling.cols),
        N_SPLITS=tiling.n_reduced_splits,
        TILE_ROWS=tiling.rows,
        TILE_COLS=tiling.cols,
        PTX_UNIT=ptx_unit if call.device_info.arch.startswith("sm_") else None,
        **constants,
        **epilogue.get_constants(n_cols, groups_fit_tile=fits_tile),
    )


def _bind_single_launch(launch: Launch) -> Run:
    launch.bind_pointers("out", "quant_scales", *KERNEL_OPERANDS)
    return lambda *args: launch.run(*args)  # `launch.run` is replaced after compilation


def _has_aligned_rows(tensor: Tensor) -> bool:
    """Return whether each row of `tensor` is contiguous and 16-byte aligned."""
    layout: Any = layouts.get_matrix_layout(tensor)
    row_strides = [stride * tensor.itemsize for stride in layout.rows[::2]]
    return tensor.stride(-1) == 1 and math.gcd(16, tensor.data_ptr(), *row_strides) == 16


def _estimate_shared_bytes(call: LinearCall, tile_rows: int, tile_cols: int) -> tuple[int, int]:
    """Return the shared memory per input feature: of one pipeline stage, and for conversions."""
    (device_info, operands, attributes), x = call, call.operands.x
    n_outputs = call.n_layers * tile_cols
    stage_bytes = n_outputs * attributes.weight_bits // 8 + tile_rows * x.itemsize
    is_16_bit = (x.itemsize, x.dtype) == (2, attributes.out_dtype)
    is_unconverted = operands.x_scales is not None or (is_16_bit and not attributes.quantizes_input)
    matrices = x, *(weight.qdata for weight in get_weights(operands))
    is_aligned = x.shape[-1] % 32 == 0 and all(map(_has_aligned_rows, matrices))
    if is_unconverted and is_aligned and device_info.arch.startswith("sm_"):
        return stage_bytes, 0  # each operand is copied to shared memory once, unchanged
    n_terms = 3 if x.itemsize == 4 else 1  # `load_input` splits a float32 into three
    return stage_bytes, 2 * (n_outputs + n_terms * tile_rows)


def plan_small_m(call: LinearCall, config: MatmulConfig, epilogue: Epilogue) -> Run:
    """Return a function `(runtime_args, out, out_scales, *KERNEL_OPERANDS)` for small M."""
    return _bind_single_launch(build_small_m_launch(call, config, epilogue))


def can_share_launch(calls: Sequence[LinearCall]) -> bool:
    """Return whether the `calls` differ only in their addresses and output widths."""

    def describe_call(call: LinearCall) -> tuple[Any, ...]:
        dtypes = [t is not None and t.dtype for t in call.operands]
        return dtypes, _build_constants(call) | {"n_cols": None}

    is_aligned = all(_has_aligned_rows(call.operands.weight) for call in calls)
    return is_aligned and all(describe_call(c) == describe_call(calls[0]) for c in calls[1:])


def build_small_m_launch(
    call: LinearCall, config: MatmulConfig, epilogue: Epilogue, others: Sequence[LinearCall] = ()
) -> Launch:
    """Return the unbound launch for `call`, and for the `others` that share it."""
    constants, device_info = _build_constants(call), call.device_info
    widths = tuple(arguments.get_result_width(c.operands, c.attributes) for c in others)
    constants["other_widths"] = widths or None
    constants["SCALE_IN_LOOP"] |= call.operands.zero_points is not None
    n_rows, n_cols, block_k = call.max_rows, constants["n_cols"] + sum(widths), constants["BLOCK_K"]
    if not device_info.arch.startswith("sm_"):
        n_rows = max(n_rows, MIN_AMD_TILE_ROWS)
    rows, cols = config.choose_tile(n_rows, call.n_layers, n_cols, device_info.multiprocessors)
    n_programs = _count_col_tiles(constants, cols, epilogue) * cdiv(n_rows, rows)
    stage_bytes, conversion_bytes = [block_k * n for n in _estimate_shared_bytes(call, rows, cols)]
    # Select warps and stages so that all programs are resident at once: a partial last wave would
    # leave memory bandwidth unused. Each warp has its own buffers.
    n_resident = min(cdiv(n_programs, device_info.multiprocessors), MAX_RESIDENT_PROGRAMS)
    available_bytes = device_info.shared_bytes // n_resident - NON_PIPELINE_BYTES

    def count_buffers(num_warps: int) -> int:
        return max(available_bytes // num_warps - conversion_bytes, 0) // stage_bytes

    n_warps = config.num_warps
    while n_warps > 1 and (n_warps * n_resident > MAX_RESIDENT_WARPS or count_buffers(n_warps) < 2):
        n_warps //= 2
    n_stages = min(config.num_stages, 1 + count_buffers(n_warps))
    tiling = _Tiling(rows, cols, n_warps, n_stages, is_batched=True)
    return _build_launch(call, constants, epilogue, tiling)


def plan_tiled(call: LinearCall, config: TiledConfig, epilogue: Epilogue) -> Run:
    """Return a function like that of `plan_small_m`, which uses large tiles and split-K."""
    constants, device_info, n_rows = _build_constants(call), call.device_info, call.max_rows
    n_cols, block_k = constants["n_cols"], min(constants["BLOCK_K"], config.tile_inputs)
    # A converted weight is a register operand of Hopper's asynchronous matmul. If one accumulator
    # spans the loop, results on an H100 are up to 1% off; scaling a K block waits for its matmul.
    constants["SCALE_IN_LOOP"] |= constants["DOT_DTYPE"] != tl.int8
    n_accumulators = call.n_layers * (1 + constants["SCALE_IN_LOOP"])
    # Hopper's fp8 matmul reads both operands from shared memory, which leaves registers for the
    # input's group scales. Otherwise those count as one more accumulator.
    if (device_info.arch, constants["DOT_DTYPE"]) != ("sm_90", tl.float8e4nv):
        n_accumulators += bool(constants["INPUT_GROUP_SIZE"])
    max_splits = config.get_max_splits(n_rows, constants["n_in"])
    min_tiles = cdiv(device_info.multiprocessors, 2 * max_splits)
    rows, cols, num_warps = config.choose_tile(n_rows, n_cols, n_accumulators, min_tiles)
    while True:
        stage_bytes, conversion_bytes = _estimate_shared_bytes(call, rows, cols)
        available_bytes = device_info.shared_bytes - NON_PIPELINE_BYTES - block_k * conversion_bytes
        n_stages = available_bytes // (block_k * stage_bytes)
        # After the K loop, the epilogue transposes the tile through shared memory.
        if n_stages >= 2 and 4 * rows * cols <= device_info.shared_bytes:
            break
        if block_k == MAX_BLOCK_K:
            block_k //= 2
        else:
            rows, cols = (rows // 2, cols) if rows >= cols else (rows, cols // 2)
    constants["BLOCK_K"] = block_k
    n_tiles = cdiv(n_rows, rows) * cdiv(n_cols, cols)
    n_programs = config.warps_per_multiprocessor * device_info.multiprocessors // num_warps
    n_splits = min(max(n_programs // n_tiles, 1), max_splits)
    tiling = _Tiling(rows, cols, num_warps, min(config.num_stages, n_stages), n_splits=n_splits)
    if n_splits == 1:
        return _bind_single_launch(_build_launch(call, constants, epilogue, tiling))

    matmul = _build_launch(call, constants, Epilogue(), tiling)
    matmul.bind_pointers("partials", *KERNEL_OPERANDS)
    reduction_tiling = _Tiling(rows=4, cols=128, num_warps=4, n_reduced_splits=n_splits)
    reduction = _build_launch(call, constants, epilogue, reduction_tiling)
    reduction.bind_pointers("out", "quant_scales", "partials", *KERNEL_OPERANDS)
    dtype = torch.float32 if constants["SCALE_IN_LOOP"] else torch.int32
    spec = TensorSpec((n_splits, call.n_layers, n_rows, n_cols), dtype)
    # Allocated in each call, so that streams and CUDA graphs share no workspace.
    allocate = device_info.make_allocator(spec, has_dynamic_rows=False)

    def run(runtime_args: RuntimeArgs, out: Any, out_scales: Any, *tensors: Any) -> None:
        matmul.run(runtime_args, partials := allocate(runtime_args), *tensors)
        reduction.run(runtime_args, out, out_scales, partials, *tensors)

    return run
