"""Measures host time and machine code on any Linux machine, and speed on a GPU if there is one."""

import argparse
import functools
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import triton_ops
from triton_ops.benchmark import functions, layers, models, training
from triton_ops.benchmark.environment import NO_GPU, describe_setup, format_setup
from triton_ops.benchmark.report import Row, describe_error, format_progress, format_table
from triton_ops.benchmark.workloads import WORKLOADS
from triton_ops.cli.parsing import parse_shape
from triton_ops.internals import INTERPRETING
from triton_ops.tuning import compile_only_driver

from . import code, cpu, host, modules, patching, precompile, results, survey

GPU_SECTIONS = {"linear": layers, "gpu": functions, "models": models, "training": training}
# The GPU sections come first, because the others install the compile-only driver.
SECTIONS: dict[str, Any] = {
    **GPU_SECTIONS,
    "host": host,
    "modules": modules,
    "patching": patching,
    "code": code,
    "survey": survey,
    "cpu": cpu,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add_option = parser.add_argument
    add_option("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to run")
    add_option("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    shapes_help = "ROWSxCOLUMNS for the gpu section"
    add_option("--shapes", nargs="+", type=parse_shape, default=functions.SHAPES, help=shapes_help)
    add_option("--out", type=Path, default=results.RESULTS_DIRECTORY, help="the output directory")
    add_option("--budget", type=float, default=math.inf, help="seconds in which cases may start")
    add_option("--resume", action="store_true", help="skip the cases that have saved results")
    add_option("--rehearse", action="store_true", help="dry-run the GPU sections without a GPU")
    if INTERPRETING:
        parser.error("unset TRITON_INTERPRET: the interpreter's times do not predict a GPU's")
    return parser.parse_args()


def make_case_key(case: tuple[Any, ...]) -> str:
    return " ".join(map(str, case))


def run_case(section: Any, case: tuple[Any, ...], recorder: results.Recorder) -> list[Row]:
    """Measure `case` of `section`, save its rows or its error in `recorder`, and return them."""
    key = make_case_key(case)
    # Saved first, so that --resume can detect a case that kills the process.
    placeholder = {"workload": case[0], "error": f"the process exited during {key}"}
    recorder.save(key, [{**placeholder, "cut off": recorder.count_interruptions(key) + 1}])
    try:
        rows = list(section.measure_case(*case))
    except Exception as error:
        rows = [{"workload": case[0], "error": f"{key}: {describe_error(error)}"}]
    recorder.save(key, rows)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # raises if an error has left the GPU unusable to this process
    return rows


def main() -> None:
    args, setup = parse_arguments(), describe_setup()
    deadline = time.monotonic() + args.budget
    if args.rehearse:
        setup["GPU"] = results.DRY_RUN_DEVICE
        compile_only_driver.install_driver("sm_90")
        # Inductor would spend seconds on C++ for each case.
        torch.compile = functools.partial(torch.compile, backend="aot_eager")
    print(format_setup(setup))
    path, has_failed = args.out / results.make_file_name(setup), False

    for name in filter(args.only.__contains__, SECTIONS):
        section = SECTIONS[name]
        print(f"\n## {section.__doc__}\n")
        if name in GPU_SECTIONS and setup["GPU"] == NO_GPU:
            print("Not measured: this machine has no GPU.")
            continue
        recorder = results.Recorder(path, name, setup)
        shape_options = {"shapes": args.shapes} if section is functions else {}
        planned = pending = section.list_cases(args.workloads, **shape_options)
        if args.resume:
            pending = [case for case in pending if not recorder.is_finished(make_case_key(case))]
        if section in (functions, models) and pending and not args.rehearse:
            jobs = [(section.precompile_case, case) for case in pending]
            precompile.run_jobs(jobs, min((deadline - time.monotonic()) / 3, 1800))
        rows = []
        with triton_ops.backend("triton"):
            for index, case in enumerate(tqdm(pending, name, disable=None)):
                if time.monotonic() >= deadline:
                    print(f"{len(pending) - index} cases were not reached; continue with --resume.")
                    break
                rows += run_case(section, case, recorder)
        print(format_table(rows))
        # Read from the saved results, so that a failure in an earlier run still counts.
        saved = [row for case in planned for row in recorder.cases.get(make_case_key(case), [])]
        has_failed |= any("error" in r and r.get("contender", "ours") == "ours" for r in saved)
        n_finished = sum(recorder.is_finished(make_case_key(case)) for case in planned)
        print(format_progress(name, n_finished, len(planned)))
    print(f"\nThe results are in {path}. `python -m benchmarks.report` copies them to the docs.")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
