"""Summarizes and plots benchmark results. The functions take only rows without an error."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from .report import Row

MIN_LARGE_ELEMENTS, MAX_SMALL_ROWS = 2**24, 256
BASELINES = ("eager", "torch.compile", "torch chunked", "Liger", "torchao")


def group_rows(rows: list[Row], *columns: str) -> dict[tuple[Any, ...], list[Row]]:
    """Return `rows` grouped by their values in `columns`."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def _count_elements(row: Row) -> int:
    return row["rows"] * row["columns"]


def _get_values(rows: list[Row], column: str) -> dict[str, float]:
    """Return each implementation's value in `column`, ours first. `rows` are of a single case."""
    values = {row["contender"]: row[column] for row in rows if column in row}
    return {label: values[label] for label in ("ours", *BASELINES) if label in values}


def _compute_ratios(rows: list[Row], column: str) -> dict[str, float]:
    """Return each baseline's value in `column` divided by ours. Below 1, the baseline is better."""
    values = _get_values(rows, column)
    ours = values.pop("ours", None)
    return {baseline: value / ours for baseline, value in values.items()} if ours else {}


def _format_min_ratio(rows: list[Row], column: str) -> str | None:
    """Return the lowest ratio of a baseline to ours in `column`, with its baseline and shape."""
    ratios = [
        (ratio, f"{baseline}, {n_rows} x {n_cols}")
        for (n_rows, n_cols), group in group_rows(rows, "rows", "columns").items()
        for baseline, ratio in _compute_ratios(group, column).items()
    ]
    return "{:.2f} ({})".format(*min(ratios)) if ratios else None


def summarize_gpu(rows: list[Row]) -> list[Row]:
    """Return a row per workload and pass, at its worst shape so that no slowdown is hidden."""
    summary = []
    for (name, mode), group in group_rows(rows, "workload", "pass").items():
        large = [row for row in group if _count_elements(row) >= MIN_LARGE_ELEMENTS]
        small = [row for row in group if row["rows"] <= MAX_SMALL_ROWS]
        percentages = [row["% of copy"] for row in large if row["contender"] == "ours"]
        metrics = {
            "% of copy, large": min(percentages, default=None),
            "baseline / ours, GPU time": _format_min_ratio(group, "GPU us"),
            "baseline / ours, wall time, small": _format_min_ratio(small, "wall us"),
            "baseline / ours, peak memory": _format_min_ratio(large, "peak MB"),
        }
        summary.append({"workload": name, "pass": mode, **metrics})
    return summary


def compare_with_baselines(rows: list[Row]) -> list[Row]:
    """Return a row per case with the speedup over the best baseline, narrow enough to print."""
    summary = []
    groups = group_rows(rows, "workload", "pass", "rows", "columns")
    for (name, mode, n_rows, n_cols), group in groups.items():
        row = {"call": name + " +backward" * (mode != "forward"), "shape": f"{n_rows}x{n_cols}"}
        row["% of copy"] = _get_values(group, "% of copy").get("ours")
        for label, time in _get_values(group, "GPU us").items():
            row[label.removeprefix("torch.")] = time
        for heading, column in (("speedup", "GPU us"), ("wall", "wall us")):
            if ratios := _compute_ratios(group, column):
                row[heading] = min(ratios.values())
        summary.append(row)
    return summary


def summarize_models(rows: list[Row]) -> list[Row]:
    """Return a row per model and pass, with each implementation's time in milliseconds."""
    summary = []
    for (name, mode, n_tokens), group in group_rows(rows, "workload", "pass", "tokens").items():
        row = {"model": name, "pass": mode, "tokens": n_tokens, **_get_values(group, "ms")}
        if {"ours", "eager"} <= (peaks := _get_values(group, "peak MB")).keys():
            row["peak memory / eager's"] = peaks["ours"] / peaks["eager"]
        summary.append(row)
    return summary


def plot_models(rows: list[Row], path: Path) -> None:
    """Save a bar chart of each implementation's throughput to `path`."""
    from matplotlib.figure import Figure

    groups = group_rows(rows, "pass", "tokens")
    figure = Figure((6, 1.8 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False)[:, 0]
    for ((mode, n_tokens), group), axes in zip(groups.items(), panels, strict=True):
        axes.barh([row["contender"] for row in group], [row["tokens/s"] for row in group])
        axes.set(title=f"{mode}, {n_tokens} tokens", xlabel="tokens per second")
    figure.savefig(path, dpi=80)


def plot_gpu(rows: list[Row], path: Path) -> None:
    """Save plots of GPU time and wall time against the input size to `path`."""
    from matplotlib.figure import Figure

    groups = group_rows(rows, "workload", "pass")
    figure = Figure((9, 2.4 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), 2, squeeze=False)
    for (case, group), axes_pair in zip(groups.items(), panels, strict=True):
        for axes, column in zip(axes_pair, ("GPU us", "wall us"), strict=True):
            points = sorted((row for row in group if column in row), key=_count_elements)
            for (label,), series in group_rows(points, "contender").items():
                color = f"C{('ours', *BASELINES, 'copy').index(label)}"
                sizes, times = list(map(_count_elements, series)), [row[column] for row in series]
                axes.loglog(sizes, times, ".-", label=label, color=color)
            axes.set(title=", ".join(case), xlabel="elements", ylabel=column)
        axes_pair[0].legend(fontsize="small")
    figure.savefig(path, dpi=80)
