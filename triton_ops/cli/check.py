"""`triton-ops check`: compares every workload with a float64 reference."""

import argparse
import collections
import os
import subprocess
import sys
from typing import Any

import torch
from tqdm import tqdm

from ..benchmark.accuracy import check_workload
from ..benchmark.environment import describe_setup, format_setup
from ..benchmark.report import describe_error, format_table
from ..internals import INTERPRETING
from . import options

# A typical width with many and with few rows, and an odd width. The slow interpreter gets less.
GPU_SHAPES = ((300, 4096, torch.bfloat16), (3, 4096, torch.bfloat16), (37, 1001, torch.float32))
INTERPRETER_SHAPES = ((5, 128, torch.bfloat16), (70, 13, torch.float32))


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser("check", help="compare every kernel with float64 on this GPU")
    options.add_ops_option(parser)
    parser.set_defaults(run=_run_check)


def _run_check(args: argparse.Namespace) -> None:
    if not (INTERPRETING or torch.cuda.is_available()):  # Triton's mode is fixed at its import
        ops_arguments = ["--ops", *args.ops] if args.ops else []
        command = [sys.executable, "-m", "triton_ops", "check", *ops_arguments]
        sys.exit(subprocess.call(command, env={**os.environ, "TRITON_INTERPRET": "1"}))
    print(format_setup(describe_setup()))
    if INTERPRETING:
        print("The kernels run in Triton's interpreter, so this does not validate any GPU.")
    device, shapes = ("cpu", INTERPRETER_SHAPES) if INTERPRETING else ("cuda", GPU_SHAPES)
    workloads = options.select_workloads(args.ops).items()
    cases = [(name, w, *s) for name, w in workloads for s in shapes if w.supports_width(s[1])]
    counts = collections.defaultdict[str, dict[str, int]](lambda: {"passed": 0, "failed": 0})
    failures = []
    for name, workload, n_rows, n_cols, dtype in tqdm(cases, "checking", disable=None):
        try:
            errors = check_workload(workload, n_rows, n_cols, dtype, device)
        except Exception as error:  # a kernel that cannot compile or launch fails its case
            errors = [describe_error(error)]
        counts[workload.function.__name__]["failed" if errors else "passed"] += 1
        failures += [f"{name}, {n_rows} x {n_cols}, {dtype}: {error}" for error in errors]
    print(format_table([{"function": function, **count} for function, count in counts.items()]))
    if failures:
        failures.append("FAILED. Until this is fixed, set TRITON_OPS_BACKEND=torch.")
        sys.exit("\n".join(failures))
    print(f"PASSED: all {len(cases)} cases agree with float64.")
