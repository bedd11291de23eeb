"""Shared fixtures.

pytest may load this plugin before the tier is known, so each fixture imports `triton_ops` itself.
"""

import pytest
import torch


@pytest.fixture(scope="session")
def launch_log(needs_triton):
    """A log of launched kernels' names. Also enables bounds checks and poisons new buffers."""
    from triton_ops.internals import INTERPRETING
    from triton_ops.runtime.device import DeviceInfo
    from triton_ops.runtime.launch import Launch

    from .bounds import install_bounds_check
    from .interpreter_caches import install_caches

    kernel_names = []
    original_make_allocator = DeviceInfo.make_allocator

    def make_poisoning_allocator(device_info, spec, *args, **kwargs):
        allocate = original_make_allocator(device_info, spec, *args, **kwargs)
        poison = torch.nan if spec.dtype.is_floating_point else -99
        return lambda runtime_args: allocate(runtime_args).fill_(poison)

    def get_run(launch):
        kernel_names.append(launch.kernel.__name__)
        return vars(launch)["run"]

    with pytest.MonkeyPatch.context() as monkeypatch:
        install_bounds_check(monkeypatch)
        if INTERPRETING:
            install_caches(monkeypatch)
        monkeypatch.setattr(DeviceInfo, "make_allocator", make_poisoning_allocator)
        logged_run = property(get_run, lambda launch, run: vars(launch).update(run=run))
        monkeypatch.setattr(Launch, "run", logged_run, raising=False)
        yield kernel_names


@pytest.fixture
def launches(launch_log):
    """Select the Triton backend, and yield the names of the kernels launched during the test."""
    import triton_ops

    launch_log.clear()
    with triton_ops.backend("triton"):
        yield launch_log


@pytest.fixture(params=["triton", "torch"])
def either_backend(request):
    """Parametrize a test over the "triton" and "torch" backends."""
    import triton_ops

    if request.param == "triton":
        request.getfixturevalue("launches")
    with triton_ops.backend(request.param):
        yield request.param


@pytest.fixture
def backend(either_backend, request):
    """Like `either_backend`, but fail a "triton" test that launches no kernel."""
    kernel_names = request.getfixturevalue("launches") if either_backend == "triton" else None
    yield either_backend
    assert kernel_names is None or kernel_names, "no kernel ran"


@pytest.fixture
def larger_tiles(monkeypatch, pytestconfig):
    """Widen tiles 32 times in the interpreter, whose run time is proportional to the tile count."""
    from triton_ops.runtime.config_types import Config

    get_widest_tile = Config.get_widest_tile
    if pytestconfig.option.tier == "interpreter":
        monkeypatch.setattr(
            Config,
            "get_widest_tile",
            lambda *args: (get_widest_tile(*args)[0], 32 * get_widest_tile(*args)[1]),
        )
