"""The options that the commands share, and the workloads that they select."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from ..benchmark.architectures import PRESETS, read_checkpoint_scheme
from ..benchmark.workloads import LAYERS, WORKLOADS, Workload
from ..nn.schemes import SCHEMES
from .parsing import StoreOnce, parse_count, parse_model, parse_shape

ALL_WORKLOADS = WORKLOADS | LAYERS
FUNCTIONS = sorted({workload.function.__name__ for workload in ALL_WORKLOADS.values()})
WIDTH_REQUIREMENT = (
    "group quantization needs a width that is a multiple of 128, and quantized_linear one that is "
    "also at most 32768"
)


def add_list_option(parser: Any, flag: str, **kwargs: Any) -> None:
    """Add the option `flag`, which takes one or more values and may be repeated, to `parser`."""
    parser.add_argument(flag, action="extend", nargs="+", **kwargs)


def add_ops_option(parser: argparse.ArgumentParser) -> None:
    names = list(dict.fromkeys([*FUNCTIONS, *ALL_WORKLOADS]))
    help_text = f"functions or workloads (default: all): {', '.join(names)}"
    add_list_option(parser, "--ops", choices=names, metavar="OP", help=help_text)


def add_shape_options(parser: argparse.ArgumentParser, default_tokens: list[int]) -> Any:
    """Add the options that select calls to `parser`. Return the `--shapes`/`--model` group."""
    add_ops_option(parser)
    group = parser.add_mutually_exclusive_group(required=True)
    add_list_option(group, "--shapes", type=parse_shape, metavar="ROWSxCOLUMNS")
    help_text = f"a transformers model name or directory, or one of {', '.join(PRESETS)}"
    help_text += "; only its config is read"
    group.add_argument("--model", action=StoreOnce, type=parse_model, help=help_text)
    help_text = "quantize the model with this scheme (default: a quantized checkpoint's scheme)"
    parser.add_argument("--scheme", action=StoreOnce, choices=SCHEMES, help=help_text)
    help_text = f"token counts of the model's batch (default: {default_tokens})"
    add_list_option(parser, "--tokens", type=parse_count, help=help_text)
    parser.set_defaults(default_tokens=default_tokens)
    return group


def resolve_shape_options(args: argparse.Namespace) -> None:
    """Reject the options that would have no effect, and set the default tokens and scheme."""
    if args.shapes and (args.scheme or args.tokens):
        raise ValueError("--scheme and --tokens cannot be used with --shapes; use --model or --ops")
    if args.model and args.ops:
        raise ValueError(
            "--ops cannot be used with --model, which determines the ops; use --shapes"
        )
    if args.ops and args.scheme:
        raise ValueError(f"--scheme has no effect with --ops; add {args.scheme} to --ops instead")
    args.tokens = args.tokens or args.default_tokens
    if args.model and not args.scheme:
        args.scheme = read_checkpoint_scheme(args.model)


def select_workloads(ops: Sequence[str] | None) -> dict[str, Workload]:
    """Return the workloads that `ops` names, directly or by their function. None selects all."""
    return {
        name: workload
        for name, workload in ALL_WORKLOADS.items()
        if not ops or name in ops or workload.function.__name__ in ops
    }


def check_widths(ops: Sequence[str] | None, shapes: Sequence[tuple[int, int]]) -> None:
    """Report each of `ops` that cannot run at one of `shapes`, and raise if none can run at any."""
    pairs = [(op, n_cols) for op in ops or () for _, n_cols in shapes]
    skipped = [
        f"--ops {op} at width {n_cols}"
        for op, n_cols in pairs
        if not any(workload.supports_width(n_cols) for workload in select_workloads([op]).values())
    ]
    message = f"{', '.join(dict.fromkeys(skipped))}: {WIDTH_REQUIREMENT}"
    if skipped and len(skipped) == len(pairs):
        raise ValueError(f"nothing matched {message}")
    if skipped:
        print(f"triton-ops: skipping {message}", file=sys.stderr)
