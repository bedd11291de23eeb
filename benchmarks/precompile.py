"""Fills the compilers' disk caches in parallel, before the benchmarks are timed sequentially."""

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor.config

from triton_ops.benchmark.environment import count_workers

GPU_BYTES_PER_WORKER = 6 * 2**30
Job = tuple[Callable[..., None], tuple[Any, ...]]


def _run_job(job: Job) -> None:
    torch._inductor.config.compile_threads = 1
    # The other workers disturb Inductor's timings here, so its choices must not be cached.
    torch._inductor.config.autotune_local_cache = False
    precompile, case = job
    precompile(*case)
    torch.cuda.empty_cache()


def run_jobs(jobs: Sequence[Job], timeout_seconds: float) -> None:
    """Call each job's function with its case, in worker processes that share the GPU."""
    n_workers = min(count_workers(), max(torch.cuda.mem_get_info()[0] // GPU_BYTES_PER_WORKER, 1))
    with multiprocessing.get_context("spawn").Pool(n_workers) as pool:
        pool.map_async(_run_job, jobs, chunksize=1).wait(timeout_seconds)
