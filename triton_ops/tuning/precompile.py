"""Compiles candidates in parallel, and reads their registers, spills and load width.

Worker processes compile with the compile-only driver. They fill Triton's disk cache, so the process
that times the candidates compiles nothing. `multiprocessing` is not used because its workers would
run the user's script again.
"""

import contextlib
import dataclasses
import hashlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from ..benchmark.environment import count_workers
from ..benchmark.report import describe_error
from ..runtime.configs import TuningKey
from . import compile_only_driver
from .calls import Call
from .machine_code import read_resources


class CompileResult(NamedTuple):
    error: str | None = None
    registers: int = 0
    spilled_bytes: int = 0
    load_bytes: int | None = None
    fingerprint: str = ""  # equal for candidates that launch the same binary on the same grid


def compile_candidate(call: Call, tuning_key: TuningKey, candidate: Any) -> CompileResult:
    """Compile `call` with `candidate` for `tuning_key`, and return the kernel's resource usage."""
    driver = compile_only_driver.install_driver(arch := call.device_info.arch)
    cpu_device_info = dataclasses.replace(call.device_info, device=torch.device("cpu"))
    call = call._replace(device_info=cpu_device_info)
    tensors = call.make_tensors(fill=False)
    try:
        with driver.record_launches() as launches:
            call.make_plan(tensors, tuning_key, candidate)(*tensors)
    except Exception as error:  # any compiler error excludes only this candidate from the sweep
        return CompileResult(error=describe_error(error))
    # A key may extend its kernel's name: "norm_backward_columns" configures "norm_backward".
    name = "quantized_matmul" if tuning_key.kernel.startswith("linear") else tuning_key.kernel
    launch = next((record for record in launches if name.startswith(record.binary.name)), None)
    if launch is None:  # the candidate falls back to PyTorch
        return CompileResult(fingerprint="no kernel")
    fingerprint = hashlib.sha256(launch.binary.code + repr(launch.grid).encode()).hexdigest()
    return CompileResult(None, *read_resources(launch.binary.code, arch), fingerprint)


class CompilerPool:
    """A context manager for compiler processes, which start on demand."""

    def __init__(self) -> None:
        self._idle_workers: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count_workers())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle_workers.empty():
            _stop_worker(self._idle_workers.get())

    def compile_candidates(
        self, call: Call, tuning_key: TuningKey, candidates: list[Any]
    ) -> Iterator[CompileResult]:
        """Start compiling `candidates` now, and return an iterator over the results in order."""
        return self._threads.map(self._send_request, [(call, tuning_key, c) for c in candidates])

    def _send_request(self, request: tuple[Any, ...]) -> CompileResult:
        try:
            process = self._idle_workers.get_nowait()
        except queue.Empty:
            process = _start_worker()
        assert process.stdin and process.stdout
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):  # LLVM aborts its process on some inputs
            _stop_worker(process)
            return CompileResult(error="the compiler process exited unexpectedly")
        self._idle_workers.put(process)
        return result


def _start_worker() -> subprocess.Popen[bytes]:
    paths = [str(Path(__file__).parents[2]), *sys.path]
    return subprocess.Popen(
        [sys.executable, "-c", f"import {__name__} as worker; worker.serve_requests()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)},
    )


def _stop_worker(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def serve_requests() -> None:
    """Run a worker: call `compile_candidate` on each pickled request from standard input."""
    # The compiler prints to standard output when it fails, so responses use a duplicate of it.
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            pickle.dump(compile_candidate(*pickle.load(sys.stdin.buffer)), responses)
            responses.flush()
