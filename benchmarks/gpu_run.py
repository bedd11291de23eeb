"""Runs the GPU tests, the sweep and the benchmarks, and saves their results in one directory.

It needs no installation and no network. Each stage ends within its timeout even if a command hangs,
and resumes from the results that are already in the directory.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from triton_ops.benchmark.environment import count_workers
from triton_ops.benchmark.report import format_progress
from triton_ops.cli.options import FUNCTIONS

ROOT = Path(__file__).parents[1]
# Each stage is under 9 minutes, and the total is 24.
STAGE_TIMEOUT_SECONDS = {"tests": 420, "tune": 510, "bench": 510}
GRACE_SECONDS = 15  # for an interrupted command to print its summary
LAST_CASE_SECONDS = 45  # a budget only stops new cases from starting
MAX_RESTARTS = 5
# The highest-priority shapes, which fit in one stage. --full plans all shapes, for several runs.
TUNED_SHAPES = ("8192x4096", "256x4096", "8192x768", "8192x11008", "8x4096")
TIMED_SHAPES = ("32768x4096", "256x4096", "1x4096")
# A dry run takes one workload of each kernel family.
DRY_RUN_WORKLOADS = ("bias_gelu", "rms_norm", "scale")
DRY_RUN_TESTS = "test_output_and_gradients_match_float64 and bias_gelu"


class Stage:
    """Runs the commands of the stage `name` under one deadline, with one log file."""

    def __init__(self, name: str, directory: Path, dry_run: bool, full: bool = False) -> None:
        self.directory, self.dry_run, self.full = directory, dry_run, full
        self.progress: dict[str, tuple[int, int]] = {}  # the reached and planned cases, by label
        self.log_path = directory / f"{name}.log"
        self.deadline = time.monotonic() + STAGE_TIMEOUT_SECONDS[name] - GRACE_SECONDS

    def format_budget(self, fraction: float = 1) -> str:
        """Return a `--budget` option for `fraction` of the remaining time."""
        seconds = max(self.deadline - time.monotonic() - LAST_CASE_SECONDS, 0)
        return f"--budget={seconds * fraction:.0f}"

    def run_module(self, *arguments: str, interpret: bool = False) -> bool:
        """Run `python -m` with `arguments`, and return whether it succeeded before the deadline."""
        if (seconds := self.deadline - time.monotonic()) <= 0:
            return False
        environment = {
            **os.environ,
            "TRITON_INTERPRET": str(int(interpret)),
            "TRITON_OPS_CONFIG_DIR": str(self.directory / "autotune_configs"),
            "HF_HUB_OFFLINE": "1",
        }
        with open(self.log_path, "a", encoding="utf-8") as log:
            print("$ python -m", *arguments, file=log, flush=True)
            start = log.tell()
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", *arguments],
                cwd=ROOT,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that its workers can be stopped with it
            )
            try:
                return process.wait(seconds) == 0
            except subprocess.TimeoutExpired:
                print("\nThe stage timed out.", file=log, flush=True)
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
                return False
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                output = self.log_path.read_bytes()[start:].decode(errors="replace")
                for label, *counts in re.findall(r"^(\w+): reached (\d+) of (\d+)$", output, re.M):
                    self.progress[label] = int(counts[0]), int(counts[1])

    def run_tests(self) -> bool:
        progress_path = self.directory / "tests.jsonl"
        options = ["-q", "-rfE", "--tb=short", "-p", "no:cacheprovider"]
        # Not --dist=loadgroup, which endlessly requeues a test that kills its worker.
        options += [f"-n{count_workers()}", "--dist=load", "--max-worker-restart=32"]
        tier = ["--tier=gpu"]
        if self.dry_run:
            tier = ["--tier=emulator", "-k", DRY_RUN_TESTS]
        self.run_module("pytest", *options, f"--progress={progress_path}", *tier)
        lines = progress_path.read_text("utf-8").splitlines() if progress_path.exists() else []
        records = [json.loads(line) for line in lines]
        outcomes = {record["test"]: record["outcome"] for record in records if "test" in record}
        if planned := [record["planned"] for record in records if "planned" in record]:
            self.progress["tests"] = len(outcomes), planned[-1]
        return bool(outcomes) and "failed" not in outcomes.values()

    def run_tune(self) -> bool:
        sizes = ["--preset=common"] if self.full else ["--shapes", *TUNED_SHAPES]
        ops = FUNCTIONS
        if self.dry_run:
            sizes, ops = ["--shapes=2x128"], [*DRY_RUN_WORKLOADS, "w4a16"]
        command = ["triton_ops", "tune", *sizes, "--ops"]
        tune_ops = functools.partial(self.run_module, *command, interpret=self.dry_run)
        if tune_ops(*ops, self.format_budget()):
            return True
        # A failed launch breaks all later ones in its process, so retry with a process per op.
        for index, name in enumerate(ops):
            tune_ops(name, self.format_budget(1 / (len(ops) - index)))
        tune_ops(*ops, "--budget=0")  # only prints the overall progress
        return False

    def run_bench(self) -> bool:
        command = ["benchmarks", "--resume", f"--out={self.directory / 'results'}", "--only", "gpu"]
        if self.dry_run:
            command += ["--rehearse", "--shapes=8x128", "--workloads", *DRY_RUN_WORKLOADS]
        else:
            command += ["linear"]
            command += ["training", "models"] if importlib.util.find_spec("transformers") else []
            command += [] if self.full else ["--shapes", *TIMED_SHAPES]
        for _ in range(MAX_RESTARTS):  # restart after a case that kills the process
            has_passed = self.run_module(*command, self.format_budget())
            if has_passed or self.is_complete():
                return has_passed
        return False

    def is_complete(self) -> bool:
        return bool(self.progress) and all(n == total for n, total in self.progress.values())

    def describe_status(self, has_passed: bool) -> str:
        if not has_passed:
            return "had failures or timed out"
        return "passed" if self.is_complete() else "is unfinished; run it again to resume"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_run", description=__doc__)
    add_option = parser.add_argument
    add_option("out", type=Path, help="the output directory for the logs, table and results")
    add_option("--stages", nargs="+", choices=STAGE_TIMEOUT_SECONDS, default=STAGE_TIMEOUT_SECONDS)
    add_option("--rehearse", action="store_true", help="do a dry run without a GPU")
    add_option("--from", dest="previous", type=Path, help="resume from this output directory")
    add_option("--full", action="store_true", help="plan every shape, which takes several runs")
    args = parser.parse_args()
    if args.rehearse == torch.cuda.is_available():
        parser.error("--rehearse is required without a GPU, and not allowed with one")
    args.out.mkdir(parents=True, exist_ok=True)
    if args.previous:
        if not args.previous.is_dir():
            parser.error(f"--from must be a directory, got {args.previous}")
        for path in filter(Path.is_file, args.previous.rglob("*")):
            if not (destination := args.out / path.relative_to(args.previous)).exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, destination)  # without its mode, which may be read-only

    statuses = []
    for name in args.stages:
        start, stage = time.monotonic(), Stage(name, args.out.resolve(), args.rehearse, args.full)
        statuses.append(stage.describe_status(getattr(stage, f"run_{name}")()))
        counts = "".join(f"; {format_progress(key, *n)}" for key, n in stage.progress.items())
        seconds = time.monotonic() - start
        print(f"{name} {statuses[-1]}{counts}; {seconds:.0f} s; see {stage.log_path}", flush=True)
    sys.exit(set(statuses) != {"passed"})


if __name__ == "__main__":
    main()
