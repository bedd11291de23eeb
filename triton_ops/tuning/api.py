"""The public tuning API: `autotune` and `override`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..benchmark.report import Row, format_table
from ..checks import check_choice, check_number
from ..runtime import configs, tables
from ..runtime.plans import clear_plan_caches
from .calls import record_calls


@contextmanager
def autotune(budget_seconds: float | None = None, *, force: bool = False) -> Iterator[list[Row]]:
    """Record the kernel calls in a `with` block, forward and backward, and tune them on exit.

    Nothing is timed inside the block, and nothing is tuned if the block raises. The sweep runs on
    separate random tensors, saves each result to the user's tuning table as soon as it is
    measured, and prints a summary. It warns if the block launched no kernel.

    Args:
        budget_seconds: Start no new tuning job after this many seconds. None sets no limit.
        force: Also tune the calls that already have a table entry, which are skipped by default.

    Yields:
        A list that is filled on exit with the rows of the summary, one dict per tuning key.

    Raises:
        ValueError: If `budget_seconds` is negative or NaN.

    Example::

        model = triton_ops.nn.LayerNorm(4096).cuda()
        with triton_ops.autotune(budget_seconds=120) as rows:
            model(torch.randn(512, 4096, device="cuda")).sum().backward()
        print([row["best"] for row in rows])
    """
    if budget_seconds is not None and not check_number("budget_seconds", budget_seconds) >= 0:
        raise ValueError(f"budget_seconds must be 0 or more, got {budget_seconds}")
    rows: list[Row] = []
    with record_calls() as calls:
        yield rows
    if not calls:
        warnings.warn("autotune() tuned nothing: no call in its block ran a kernel", stacklevel=3)
        return
    from .sweep import run_sweep  # imports Triton, which is installed since a kernel has run

    rows += run_sweep(calls, tables.get_user_directory(), budget_seconds, force)
    print(format_table(rows))


@contextmanager
def override(kernel: str, **fields: int) -> Iterator[None]:
    """Replace fields of a kernel's default config inside a `with` block, in every thread.

    The override takes precedence over the tuning tables. If several are active for one kernel, the
    most recent applies. `triton-ops configs` lists the kernels and their config fields.

    Args:
        kernel: The name of the kernel, such as "norm_forward".
        **fields: The config fields to set. The others keep their defaults.

    Yields:
        None.

    Raises:
        ValueError: If `kernel` is unknown, or `fields` do not form a valid config for it. A call
            inside the block raises it if the config is invalid for that call's shape.

    Example::

        x = torch.randn(512, 4096, device="cuda")
        with triton_ops.override("norm_forward", num_warps=8):
            y = triton_ops.rms_norm(x, 4096)
    """
    defaults = configs.load_defaults()
    check_choice("kernel", kernel, dict.fromkeys(name for name, _ in defaults))
    kernel_defaults = [config for (name, _), config in defaults.items() if name == kernel]
    if not any(configs.replace_fields(config, fields) for config in kernel_defaults):
        raise ValueError(
            f"{fields=} is not a valid config for {kernel=}; a default is {kernel_defaults[0]}"
        )
    token = object()
    configs.overrides[token] = kernel, fields
    clear_plan_caches()
    try:
        yield
    finally:
        del configs.overrides[token]
        clear_plan_caches()
