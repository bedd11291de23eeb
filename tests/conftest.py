"""Test tier selection. One tier per run: Triton cannot interpret and compile in one process."""

import importlib.util
import os
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from .selection import ProgressRecorder, sample_tests

pytest_plugins = ["tests.fixtures"]

# The markers that each tier selects. None denotes a value test, which has no tier marker.
TIER_MARKERS = {
    "interpreter": {None},
    "emulator": {None, "emulator"},
    "compiled": {"compiled"},
    "gpu": {None, "gpu"},
}


def pytest_addoption(parser):
    default_tier = "gpu" if torch.cuda.is_available() else "interpreter"
    parser.addoption("--tier", choices=TIER_MARKERS, default=default_tier)
    parser.addoption("--arch", default="sm_90", help="compile target of the emulator tier")
    parser.addoption(
        "--sample", type=float, default=1, metavar="FRACTION", help="fraction of value tests to run"
    )
    parser.addoption(
        "--progress",
        type=Path,
        metavar="FILE",
        help="append test outcomes to FILE, and deselect the tests that it already lists",
    )


def pytest_configure(config):
    # Triton reads TRITON_INTERPRET at import time, so it must not be imported before this line.
    os.environ["TRITON_INTERPRET"] = str(int(config.option.tier == "interpreter"))
    os.environ.pop("TRITON_OPS_BACKEND", None)
    torch.set_num_threads(1)
    # Use a temporary directory, so that the user's tuning tables are neither read nor written.
    config_directory = tempfile.TemporaryDirectory()
    config.add_cleanup(config_directory.cleanup)
    os.environ["TRITON_OPS_CONFIG_DIR"] = config_directory.name
    if config.option.progress:
        config.pluginmanager.register(ProgressRecorder(config))
    if config.option.tier == "emulator":
        from .emulator.launcher import install_emulator

        install_emulator(config.option.arch)


def pytest_report_header(config):
    return f"tier: {config.option.tier}; torch {torch.__version__}"


def pytest_ignore_collect(collection_path):
    """Without Triton, ignore the modules that have a tier marker, because they import it."""
    if collection_path.suffix != ".py" or importlib.util.find_spec("triton"):
        return None
    source = collection_path.read_text("utf-8")
    return any(f"pytestmark = pytest.mark.{tier}" in source for tier in TIER_MARKERS) or None


def _get_tier_marker(item):
    return next((tier for tier in TIER_MARKERS if item.get_closest_marker(tier)), None)


def _runs_kernels(item):
    backend = getattr(item, "callspec", None) and item.callspec.params.get("either_backend")
    return backend == "triton" or (backend != "torch" and "launches" in item.fixturenames)


def pytest_collection_modifyitems(config, items):
    value_tests = [item for item in items if _get_tier_marker(item) is None]
    selected = value_tests
    # Tests that launch no kernel would only repeat the interpreter tier.
    if config.option.tier == "emulator":
        selected = [
            item
            for item in value_tests
            if _runs_kernels(item) and not item.get_closest_marker("not_emulated")
        ]
    deselected = set(value_tests) - set(
        sample_tests(selected, config.option.sample, config.option.arch)
    )
    tier_markers = TIER_MARKERS[config.option.tier]
    deselected |= {item for item in items if _get_tier_marker(item) not in tier_markers}
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        # After a sticky CUDA error every later test would fail. Exit, so that xdist starts a new
        # worker.
        except RuntimeError:
            os._exit(1)


@pytest.fixture
def memory_lock(device, tmp_path_factory):
    """A file lock that serializes, across xdist workers, tests that need many GB of GPU memory."""
    if device == "cpu":
        yield
        return
    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu_memory.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def tables_directory(tmp_path, monkeypatch):
    """An empty directory that TRITON_OPS_CONFIG_DIR points to."""
    from triton_ops.runtime.plans import clear_plan_caches

    monkeypatch.setenv("TRITON_OPS_CONFIG_DIR", str(tmp_path))
    clear_plan_caches()
    yield tmp_path
    clear_plan_caches()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device(pytestconfig):
    return "cuda" if pytestconfig.option.tier == "gpu" else "cpu"


@pytest.fixture(scope="session")
def needs_triton():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")


@pytest.fixture(autouse=True)
def driver(request):
    """Select the Triton backend in `compiled` and `gpu` tests.

    Yields the compile-only driver in `compiled` tests, and None in all others.
    """
    marker = _get_tier_marker(request.node)
    if marker not in ("compiled", "gpu"):
        yield None
        return
    import triton_ops
    from triton_ops.tuning import compile_only_driver

    with triton_ops.backend("triton"):
        yield compile_only_driver.install_driver("sm_90") if marker == "compiled" else None
