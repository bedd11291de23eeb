"""DDP, FSDP2 and DTensor tests, run in two processes over gloo with interpreted kernels."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def test_distributed_checks_pass_on_two_ranks(needs_triton, tmp_path):
    def run_rank(rank):
        return subprocess.run(
            [sys.executable, "-m", "tests.dispatch.two_ranks", str(rank), tmp_path / "store"],
            cwd=Path(__file__).parents[2],
            env={
                **os.environ,
                "TRITON_INTERPRET": "1",
                "GLOO_SOCKET_IFNAME": "lo",
                "CUDA_VISIBLE_DEVICES": "",
            },
            capture_output=True,
            text=True,
            timeout=300,
        )

    with ThreadPoolExecutor(2) as pool:
        processes = list(pool.map(run_rank, range(2)))
    output = "\n".join(process.stdout + process.stderr for process in processes)
    assert all(process.returncode == 0 and "finished" in process.stdout for process in processes), (
        output
    )
