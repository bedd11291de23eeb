"""`triton-ops tune`, which runs a sweep, and `triton-ops configs`, which shows the lookups."""

import argparse
import itertools
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

from ..backends import backend
from ..benchmark.report import Row, describe_config, describe_error, format_progress, format_table
from ..internals import INTERPRETING, TRITON_INSTALLED
from ..runtime import tables
from ..tuning.calls import CallCounter, record_calls
from ..tuning.model_calls import record_model_calls
from . import options
from .parsing import StoreOnce, parse_dtype, parse_path, parse_seconds, parse_target
from .table_usage import describe_table_usage

if TRITON_INSTALLED:
    from ..tuning import compile_only_driver
    from ..tuning.precompile import CompilerPool
    from ..tuning.sweep import FAILED, NOT_REACHED, make_jobs, run_sweep

# The models of each preset, and their widths, which are used instead when --ops is given.
PRESETS = {
    "gpt2": (("gpt2",), (768, 3072)),
    "llama": (("llama", "llama-8b"), (4096, 11008, 14336)),
    "common": (("llama", "gpt2", "bert"), (4096, 768, 11008, 1024, 3072, 8192)),
}
DEFAULT_TOKEN_COUNTS = [1, 512, 8192]


def add_commands(subparsers: Any) -> None:
    common = argparse.ArgumentParser(add_help=False)
    group = options.add_shape_options(common, DEFAULT_TOKEN_COUNTS)
    help_text = "a set of models; with --ops, only their widths are used"
    group.add_argument("--preset", action=StoreOnce, choices=PRESETS, help=help_text)
    options.add_list_option(common, "--dtypes", type=parse_dtype, help="default: bfloat16")
    common.add_argument("--forward-only", action="store_true", help="skip the backward passes")
    help_text = "compile for this architecture, such as sm_90, without a GPU"
    common.add_argument("--target", action=StoreOnce, type=parse_target, help=help_text)

    help_text = "time the candidate configs and save the best; with --target, only compile them"
    tune = subparsers.add_parser("tune", parents=[common], help=help_text)
    help_text = "start no new tuning job after this many seconds"
    tune.add_argument("--budget", action=StoreOnce, type=parse_seconds, help=help_text)
    tune.add_argument("--force", action="store_true", help="also retune existing table entries")
    help_text = f"the table directory (default: {tables.get_user_directory()})".replace("%", "%%")
    tune.add_argument("--config-dir", action=StoreOnce, type=parse_path, help=help_text)
    tune.set_defaults(run=_run_tune)
    help_text = "show the config that each call uses, and its source"
    subparsers.add_parser("configs", parents=[common], help=help_text).set_defaults(
        run=_run_configs
    )


def _record_workload_calls(args: argparse.Namespace, device: str) -> CallCounter:
    """Return the calls of the workloads that `args` selects, without launching a kernel."""
    shapes = args.shapes or list(itertools.product(args.tokens, PRESETS[args.preset][1]))
    options.check_widths(args.ops, shapes)
    cases = itertools.product(shapes, args.dtypes, options.select_workloads(args.ops).items())
    with backend("triton"), record_calls(launch=False) as calls:
        for (n_rows, n_cols), dtype, (name, workload) in cases:
            if not workload.supports_width(n_cols):
                continue
            needs_grad = workload.has_backward and not args.forward_only
            try:
                outputs, tensors = workload.run_forward(n_rows, n_cols, dtype, device, needs_grad)
                workload.run_backward(outputs, tensors)
                del outputs, tensors  # before the next case allocates its own
            except RuntimeError as error:  # such as a shape that exceeds the device's memory
                case = f"{name} cannot run at {n_rows}x{n_cols} in {dtype}"
                raise ValueError(f"{case}: {describe_error(error)}") from error
    return calls


def _record_selected_calls(args: argparse.Namespace) -> CallCounter:
    """Validate `args`, and return the calls of the workloads or models that they select."""
    options.resolve_shape_options(args)
    args.dtypes = args.dtypes or [torch.bfloat16]
    if args.target and INTERPRETING:
        raise ValueError("--target requires Triton's compiler, which TRITON_INTERPRET=1 disables")
    if not (args.target or INTERPRETING or torch.cuda.is_available()):
        raise ValueError("no GPU is available; pass an architecture, such as --target sm_90")
    if args.target:
        compile_only_driver.install_driver(args.target)
    device = torch.empty(0, device="cpu" if args.target or INTERPRETING else "cuda").device
    calls = CallCounter()
    if args.shapes or args.ops:
        calls = _record_workload_calls(args, device.type)
    else:
        names = [args.model] if args.model else PRESETS[args.preset][0]
        train = not args.forward_only
        for name, dtype in itertools.product(names, args.dtypes):
            calls += record_model_calls(name, args.scheme, args.tokens, dtype, device, train)
    if not calls:
        raise ValueError("nothing matched: the model runs no triton_ops kernel")
    return calls


def _compile_candidates(calls: CallCounter, budget_seconds: float | None) -> Iterator[Row]:
    """Yield the resource usage of each candidate config of `calls`, within `budget_seconds`."""
    start = time.monotonic()
    with CompilerPool() as pool:
        for job in tqdm(make_jobs(calls), "compiling", disable=None):
            if budget_seconds is not None and time.monotonic() - start >= budget_seconds:
                yield {**job.describe(), "status": "not reached"}
                continue
            results = pool.compile_candidates(job.call, job.tuning_key, job.candidates)
            for config, result in zip(job.candidates, results, strict=True):
                status = "the default" if config == job.candidates[0] else "kept"
                yield job.describe() | {
                    "config": describe_config(config),
                    "registers": result.registers,
                    "spilled bytes": result.spilled_bytes,
                    "load bytes": result.load_bytes,
                    "status": result.error or ("spills" if result.spilled_bytes else status),
                }


def _run_configs(args: argparse.Namespace) -> None:
    jobs = make_jobs(_record_selected_calls(args))
    choices = {job.tuning_key: job.call.choose_configs()[job.tuning_key] for job in jobs}
    rows = []
    for job, (key, choice) in zip(jobs, choices.items(), strict=True):
        row = {**job.describe(), "variant": key.variant, "config": describe_config(choice.config)}
        rows.append({**row, "source": choice.reason})
    print(format_table(rows))
    print(*describe_table_usage(jobs[0].call.device_info.arch, choices), sep="\n")
    n_candidates = sum(len(job.candidates) for job in jobs)
    print(f"A sweep would choose {len(jobs)} configs among {n_candidates} candidates.")


def _run_tune(args: argparse.Namespace) -> None:
    if args.target and (args.force or args.config_dir):
        option = "--force" if args.force else "--config-dir"
        raise ValueError(f"{option} has no effect with --target, which writes no table")
    calls, directory = _record_selected_calls(args), args.config_dir or tables.get_user_directory()
    if args.target:
        print(format_table(list(_compile_candidates(calls, args.budget))))
        return
    try:
        rows = run_sweep(calls, directory, args.budget, args.force)
    except KeyboardInterrupt:
        sys.exit("triton-ops: interrupted; completed results are saved, so run again to resume")
    print(format_table(rows))
    print(format_progress("tune", sum(row["best"] != NOT_REACHED for row in rows), len(rows)))
    print(f"The tables are in {directory}")
    search_path = tables.get_user_directory().resolve(), tables.get_shipped_directory().resolve()
    if directory.resolve() not in search_path:
        setting = f"TRITON_OPS_CONFIG_DIR={shlex.quote(str(directory.absolute()))}"
        print(f"Calls will not read them until you set {setting}")
    if any(row["best"].startswith(FAILED) for row in rows):
        sys.exit(1)
