"""Finds the fastest config for each tuning key of the recorded calls, and saves it in a table."""

import collections
import datetime
import functools
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from tqdm import tqdm

from ..benchmark.report import Row, describe_config, describe_error
from ..benchmark.timing import Timer, count_buffer_sets, make_timer
from ..checks import FLOATS
from ..runtime import configs, tables
from ..runtime.configs import TuningKey
from ..runtime.plans import clear_plan_caches
from .calls import Call, ConfigFilter
from .precompile import CompileResult, CompilerPool

# The fastest candidates of the first round are timed again, together with the default.
N_RETIMED_CANDIDATES = 3
N_RETIMING_ROUNDS = 9
# A smaller relative gain does not justify a separate config, however low the timing noise is.
MIN_GAIN = 0.02
# To hide memory latency, a multiprocessor needs about this many bytes of outstanding loads.
MIN_BYTES_IN_FLIGHT = 32 * 1024
LAUNCH_COST_BYTES = 4 * 2**20  # the bytes that a GPU reads in the time of the shortest kernel
FAILED, NOT_REACHED = "failed", "not reached; run again to resume"


class TuningJob(NamedTuple):
    """The candidate configs for one tuning key, and the calls to time them on."""

    call: Call  # the largest call that looks up `tuning_key`
    tuning_key: TuningKey
    candidates: list[Any]  # the default comes first
    smallest_call: Call  # differs from `call` only if the config serves every row count
    cost: int = 0  # estimates the total time of the calls, in bytes of memory traffic

    def describe(self) -> Row:
        """Return the columns that identify this job in a printed table."""
        key, name = self.tuning_key, self.call.function_name
        sizes = f"{key.n_rows or 'any'} x {key.n_cols}"
        return {"function": name, "dtype": key.dtype, "sizes": sizes, "kernel": key.kernel}

    def make_key_fields(self) -> tables.Entry:
        """Return the fields that identify this job's entry in a tuning table."""
        key, arch = self.tuning_key, self.call.device_info.arch
        fields = {"kernel": key.kernel, "variant": key.variant, "dtype": key.dtype}
        return {**fields, "arch": arch, "sizes": key.sizes}


def _list_candidates(call: Call, key: TuningKey, fits: ConfigFilter) -> list[Any]:
    """Return the configs for `key` that pass `fits` and can hide memory latency in `call`."""
    default, *alternatives = configs.load_defaults()[key.kernel, key.default_key].list_candidates()
    if call.device_info.is_saturated_by(call.n_bytes):
        alternatives = [c for c in alternatives if c.count_bytes_in_flight() >= MIN_BYTES_IN_FLIGHT]
    return list(filter(fits, [default, *alternatives]))


def make_jobs(calls: Iterable[Call]) -> list[TuningJob]:
    """Return a job per tuning key of `calls`, which may be a counter, by descending cost."""
    jobs: dict[tuple[str, TuningKey], TuningJob] = {}
    for call, count in collections.Counter(calls).items():
        for key, fits in call.list_tuning_keys().items():
            job = jobs.get((call.device_info.arch, key)) or TuningJob(call, key, [], call)
            if not job.candidates or call.n_bytes > job.call.n_bytes:
                job = job._replace(call=call, candidates=_list_candidates(call, key, fits))
            smallest_call = call if call.n_bytes < job.smallest_call.n_bytes else job.smallest_call
            n_bytes = 0 if key.kernel == "add_partial_sums" else call.n_bytes
            jobs[call.device_info.arch, key] = job._replace(
                smallest_call=job.call if key.n_rows else smallest_call,
                cost=job.cost + count * (n_bytes + LAUNCH_COST_BYTES),
            )
    return sorted(jobs.values(), key=lambda job: -job.cost)


def _is_close(actual: Tensor, expected: Tensor, min_rtol: float) -> bool:
    """Compare with a tolerance that allows any summation order but catches indexing errors."""
    # A value on the boundary between two quantized values may round either way.
    tolerance: Tensor | int = 1 if actual.dtype == torch.int8 else 0
    if actual.is_floating_point():
        rtol = max(min_rtol, torch.finfo(actual.dtype).eps) + 1e-4
        tolerance = rtol * expected.float().abs().max()
    error = (actual.double() - expected.double().reshape(actual.shape)).abs().max()
    return bool(error <= tolerance)


def filter_correct_candidates(job: TuningJob, candidates: Iterable[Any]) -> list[Any]:
    """Return the `candidates` that match the PyTorch reference when all buffers are poisoned."""
    call, tensors = job.call, job.call.make_tensors()
    expected = call.operator_pass.compute_reference(call.operator, tensors)
    # The reference may round an intermediate value to the dtype of a 16-bit input.
    dtypes = [tensor.dtype for tensor in tensors if tensor is not None and tensor.dtype in FLOATS]
    min_rtol = 2 * max([torch.finfo(dtype).eps for dtype in dtypes], default=0)

    def is_correct(candidate: Any) -> bool:
        actual = call.make_plan(tensors, job.tuning_key, candidate, poison=True)(*tensors)
        # Not strict, because `actual` may end in auxiliary outputs.
        return all(_is_close(a, e, min_rtol) for a, e in zip(actual, expected, strict=False))

    return list(filter(is_correct, candidates))


def select_fastest(samples: dict[Any, list[float]]) -> Any:
    """Return the fastest config, or the first (the default) if the gain is within the noise."""
    medians = {config: statistics.median(times) for config, times in samples.items()}
    default, best = next(iter(samples)), min(medians, key=medians.__getitem__)
    quartiles = [statistics.quantiles(samples[config], n=4) for config in (default, best)]
    noise = sum(upper - lower for lower, _, upper in quartiles)
    gain = medians[default] - medians[best]
    return best if gain > max(noise, MIN_GAIN * medians[default]) else default


def _time_candidates(job: TuningJob, candidates: list[Any]) -> dict[Any, list[float]]:
    """Time `candidates` once, and return interleaved samples of the default and the fastest."""
    device = job.call.device_info.device
    buffer_sets = {
        call: [call.make_tensors() for _ in range(count_buffer_sets(call.n_bytes, device))]
        for call in dict.fromkeys([job.call, job.smallest_call])
    }

    def make_candidate_timer(candidate: Any) -> Timer:
        timers = []
        for call, sets in buffer_sets.items():
            plan = call.make_plan(sets[0], job.tuning_key, candidate)
            timers.append(make_timer([functools.partial(plan, *inputs) for inputs in sets], device))
        # The geometric mean weights a relative gain equally on the smallest and the largest call.
        return lambda: statistics.geometric_mean([timer() for timer in timers])

    ranked = sorted(candidates[1:], key=lambda candidate: make_candidate_timer(candidate)())
    timers = {c: make_candidate_timer(c) for c in (candidates[0], *ranked[:N_RETIMED_CANDIDATES])}
    rounds = [{c: timer() for c, timer in timers.items()} for _ in range(N_RETIMING_ROUNDS)]
    return {candidate: [times[candidate] for times in rounds] for candidate in timers}


def _filter_compiled_candidates(job: TuningJob, results: list[CompileResult]) -> list[Any]:
    """Return the default, and the candidates that compile to distinct code without spills."""
    distinct = {results[0].fingerprint: job.candidates[0]}
    for candidate, result in zip(job.candidates, results, strict=True):
        if not result.error and not result.spilled_bytes:
            distinct.setdefault(result.fingerprint, candidate)
    return list(distinct.values())


def _run_job(job: TuningJob, candidates: list[Any]) -> tuple[tables.Entry, Row]:
    """Check and time `candidates`, and return the best one's table entry and a summary row."""
    default, device_info = job.candidates[0], job.call.device_info
    is_interpreter = device_info.arch == "interpreter"
    if default not in (correct_candidates := filter_correct_candidates(job, candidates)):
        raise RuntimeError(f"the default config {default} does not match the PyTorch reference")
    samples = _time_candidates(job, correct_candidates)
    best = select_fastest(samples)
    default_us, best_us = (round(statistics.median(samples[c]), 2) for c in (default, best))
    source = {
        "kind": "timed",
        "gpu": "interpreter" if is_interpreter else torch.cuda.get_device_name(device_info.device),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "microseconds": best_us,
        "default_microseconds": default_us,
    }
    row = {
        "default us": default_us,
        "best us": best_us,
        "speed-up": default_us / best_us,
        "best": "the default" if best == default else describe_config(best),
        "timed": len(correct_candidates),
        "wrong": len(candidates) - len(correct_candidates),
    }
    return {**job.make_key_fields(), "config": best._asdict(), "source": source}, row


def _precompile_jobs(jobs: Sequence[TuningJob], pool: CompilerPool) -> Iterator[list[Any]]:
    """Yield the candidates to time for each of `jobs`, while `pool` compiles the next two jobs."""

    def submit_job(job: TuningJob) -> Iterator[CompileResult] | None:
        if job.call.device_info.arch == "interpreter":
            return None
        return pool.compile_candidates(job.call, job.tuning_key, job.candidates)

    submissions = map(submit_job, jobs)
    pending = collections.deque(itertools.islice(submissions, 2))
    for job in jobs:
        pending.extend(itertools.islice(submissions, 1))
        results = pending.popleft()
        yield job.candidates if results is None else _filter_compiled_candidates(job, list(results))


def run_sweep(
    calls: Iterable[Call], directory: Path, budget_seconds: float | None = None, force: bool = False
) -> list[Row]:
    """Tune `calls`, save each result in `directory` at once, and return a row per tuning key.

    Skip the keys that already have an entry unless `force` is set, and start no job after
    `budget_seconds`.
    """
    deadline = time.monotonic() + (math.inf if budget_seconds is None else budget_seconds)
    jobs = make_jobs(calls)
    paths = {arch: directory / f"{arch}.json" for arch in {j.call.device_info.arch for j in jobs}}
    # An unwritable directory or a corrupt table must stop the sweep before any timing.
    directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()
    entries = [e for path in paths.values() if path.exists() for e in tables.read_table(path)]
    tuned_keys = set() if force else set(map(tables.get_entry_key, entries))
    pending = [job for job in jobs if tables.get_entry_key(job.make_key_fields()) not in tuned_keys]
    rows = {job.tuning_key: {**job.describe(), "best": "already tuned"} for job in jobs}
    for job in pending:
        rows[job.tuning_key]["best"] = NOT_REACHED

    try:
        with CompilerPool() as pool, torch.no_grad(), torch.random.fork_rng():
            compiled_jobs = zip(pending, _precompile_jobs(pending, pool), strict=True)
            for job, candidates in tqdm(compiled_jobs, "tuning", len(pending), disable=None):
                if time.monotonic() >= deadline:
                    break
                device = job.call.device_info.device
                try:
                    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                        entry, row = _run_job(job, candidates)
                except Exception as error:  # one failure must not stop the other jobs
                    rows[job.tuning_key]["best"] = f"{FAILED}: {describe_error(error)}"
                else:
                    tables.merge_entries(paths[entry["arch"]], [entry])
                    rows[job.tuning_key] |= row
    finally:
        configs.load_index.cache_clear()
        clear_plan_caches()
    return list(rows.values())
