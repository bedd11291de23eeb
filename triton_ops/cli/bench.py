"""`triton-ops bench`: times functions or a model against the baselines."""

import argparse
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from ..benchmark import functions, layers, models
from ..benchmark.environment import describe_setup, format_setup
from ..benchmark.report import Row, format_table, partition_errors
from ..benchmark.summary import compare_with_baselines, plot_gpu, plot_models
from ..benchmark.workloads import LAYERS, WORKLOADS
from ..internals import INTERPRETING
from . import options
from .parsing import StoreOnce, parse_path, parse_plot_path


def add_commands(subparsers: Any) -> None:
    help_text = "time functions or a model on this GPU, against eager, torch.compile and Liger"
    parser = subparsers.add_parser("bench", help=help_text)
    options.add_shape_options(parser, [1, 4096])
    add_file_option = partial(parser.add_argument, action=StoreOnce, metavar="FILE")
    add_file_option("--json", type=parse_path, help="write all results to this file")
    add_file_option("--plot", type=parse_plot_path, help="plot the results to this PNG or SVG file")
    parser.set_defaults(run=_run_bench)


def _make_benchmarks(args: argparse.Namespace) -> Iterator[Callable[[], Iterator[Row]]]:
    """Yield a function that measures each case that `args` selects."""
    if args.model:
        yield from (partial(models.measure_case, args.model, n, args.scheme) for n in args.tokens)
        return
    options.check_widths(args.ops, args.shapes)
    names = list(options.select_workloads(args.ops))
    for case in functions.list_cases([name for name in names if name in WORKLOADS], args.shapes):
        yield partial(functions.measure_case, *case)
    for name, (n_rows, n_cols) in itertools.product(names, args.shapes):
        if name in LAYERS and LAYERS[name].supports_width(n_cols):
            yield partial(layers.measure_case, name, n_rows, n_cols, n_cols)


def has_gpu() -> bool:
    return torch.cuda.is_available() and not INTERPRETING


def _run_bench(args: argparse.Namespace) -> None:
    options.resolve_shape_options(args)
    if args.json and args.plot and args.json.resolve() == args.plot.resolve():
        raise ValueError(f"--json and --plot must be different files, got {args.json} for both")
    if not has_gpu():
        raise ValueError("bench needs a GPU, without TRITON_INTERPRET; try `triton-ops check`")
    benchmarks = list(_make_benchmarks(args))
    if args.plot:
        from matplotlib.figure import Figure

        Figure().savefig(args.plot)  # so that an invalid path or format fails before any timing
    setup, rows = describe_setup(), list[Row]()
    print(format_setup(setup))
    # The first item measures nothing, so that an unwritable --json fails before any timing.
    for run_benchmark in tqdm([list, *benchmarks], "measuring", disable=None):
        rows += run_benchmark()
        if args.json:
            args.json.write_text(json.dumps({"setup": setup, "rows": rows}, indent=1), "utf-8")
    results, failures = partition_errors(rows)
    if args.model:
        print(format_table([{k: v for k, v in row.items() if k != "workload"} for row in results]))
    else:
        print(format_table(compare_with_baselines(results)))
        print("Times are GPU microseconds. speedup is best baseline / ours; wall adds host time.")
    for row in failures:
        print(f"{row['contender']} failed on {row['workload']}: {row['error']}")
    if args.plot and results:
        (plot_models if args.model else plot_gpu)(results, args.plot)
    if any(row["contender"] == "ours" for row in failures):
        sys.exit(1)
