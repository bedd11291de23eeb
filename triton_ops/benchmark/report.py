"""Formats result rows, configs and errors as text."""

from typing import Any

Row = dict[str, Any]  # maps each column's name to its value; a failure has an "error" column


def partition_errors(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Return the `rows` without an error, and those with one."""
    return [row for row in rows if "error" not in row], [row for row in rows if "error" in row]


def describe_config(config: Any) -> str:
    """Return "name=value" for each nonzero field of `config`, and for `max_rows` even if 0."""
    fields = config._asdict().items()
    return " ".join(f"{name}={value}" for name, value in fields if value or name == "max_rows")


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500]


def format_progress(label: str, n_reached: int, n_planned: int) -> str:
    """Return a progress line in the format that benchmarks/gpu_run.py parses."""
    return f"{label}: reached {n_reached} of {n_planned}"


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if value < 10 else f"{value:.1f}"
    return "" if value is None else " ".join(str(value).split()).replace("|", r"\|")


def format_table(rows: list[Row], pad: bool = True) -> str:
    """Return `rows` as a Markdown table. With `pad`, align its columns."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_format_cell(row.get(column)) for column in columns] for row in rows)]
    # Capped, so that a long message does not widen every row.
    widths = [min(max(map(len, cells)), 80) if pad else 0 for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * max(width, 3) for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
