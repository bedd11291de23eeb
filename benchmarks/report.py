"""Regenerates the tables and plots of docs/performance.md from the JSON in benchmarks/results."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from triton_ops.benchmark import summary
from triton_ops.benchmark.environment import format_setup
from triton_ops.benchmark.report import Row, format_table, partition_errors

from . import results, survey

PAGE_PATH = Path(__file__).parents[1] / "docs/performance.md"


def summarize_survey(rows: list[Row]) -> list[Row]:
    """Return a row per metric, with its median and its three worst workloads."""
    table = []
    for column, sign in survey.METRICS.items():
        ranked = sorted((r for r in rows if column in r), key=lambda r: -sign * r[column])
        if not ranked:
            continue
        worst = [group[0] for group in summary.group_rows(ranked, "workload").values()][:3]
        examples = [f"{r[column]:.3g} ({r['workload']} {r['pass']}, {r['input']})" for r in worst]
        median = ranked[len(ranked) // 2][column]
        worst_text = "the same" if worst[0][column] == median else "; ".join(examples)
        table.append({"statistics": column, "median": median, "worst": worst_text})
    return table


def _format_range(rows: list[Row], column: str) -> str | None:
    values = [row[column] for row in rows if row.get(column) is not None]
    if not values:
        return None
    low, high = min(values), max(values)
    are_integers = all(value == int(value) for value in values)
    digits = 0 if are_integers or low >= 10 else 1 if low >= 2 else 2
    return f"{low:.{digits}f}" if low == high else f"{low:.{digits}f} to {high:.{digits}f}"


def summarize_ranges(rows: list[Row], *columns: str) -> list[Row]:
    """Return a row per pass with the range of each of `columns`, by default all the metrics."""
    if rows and not columns:
        columns = tuple(column for column in rows[0] if column not in ("workload", "pass"))
    groups = summary.group_rows(rows, "pass").items()
    return [{"pass": mode} | {c: _format_range(g, c) for c in columns} for (mode,), g in groups]


# Each function takes a section's rows without the failures.
SUMMARIES: dict[str, Callable[[list[Row]], list[Row]]] = {
    "gpu": summary.summarize_gpu,
    "linear": summary.compare_with_baselines,
    "models": summary.summarize_models,
    "training": summary.summarize_models,
    "host": lambda r: summarize_ranges(r, "ours", "eager", "ours / torch.compile", "ours / Liger"),
    "code": summarize_ranges,
    "cpu": summarize_ranges,
    "modules": lambda rows: [row for row in rows if row["pass"] == "forward"],
    "survey": summarize_survey,
}
SECTIONS_WITHOUT_FAILURES = ("linear", "modules")  # the other tables end with their failed cases


def plot_host(rows: list[Row], path: Path) -> None:
    """Save a plot of each implementation's host time per workload to `path`."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.get("pass") == "forward"][::-1]
    axes = (figure := Figure((7, 7), layout="constrained")).subplots()
    for label in ("ours", "eager", "torch.compile", "Liger"):
        times = [row.get(label, float("nan")) for row in rows]
        axes.plot(times, [row["workload"] for row in rows], "o", label=label)
    axes.set(xlabel="host microseconds for an inference call (not GPU time)", xlim=0)
    axes.grid(axis="y", alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=80)


def update_page(page: str, directory: Path, plot_directory: Path | None = None) -> str:
    """Return `page` with its `<!-- section -->` blocks filled from the results in `directory`.

    Also save the plots in `plot_directory`, if it is given.
    """
    blocks: dict[str, list[str]] = defaultdict(list)
    for path in sorted(directory.glob("*.json")):
        for name, section in results.read_results(path).items():
            if section["setup"]["GPU"] == results.DRY_RUN_DEVICE:
                raise ValueError(f"{path} must hold measured results, got a dry run (--rehearse)")
            rows, failures = partition_errors(results.get_rows(section))
            table = SUMMARIES.get(name, list)(rows)
            table += [] if name in SECTIONS_WITHOUT_FAILURES else failures
            blocks[name] += [f"{format_setup(section['setup'])}.", format_table(table, pad=False)]
            if name == "host":
                blocks[name].append("![Host time of each workload and implementation](host.png)")
                if plot_directory:
                    plot_host(rows, plot_directory / "host.png")
            if name == "gpu":
                blocks[name].append(f"![Time against size, per implementation]({path.stem}.png)")
                if plot_directory:
                    summary.plot_gpu(rows, plot_directory / f"{path.stem}.png")

    def format_block(match: re.Match[str]) -> str:
        parts = blocks[match[1]] or ["Not measured yet."]
        return "\n\n".join([f"<!-- {match[1]} -->", *parts, "<!-- end -->"])

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", format_block, page, flags=re.DOTALL)


if __name__ == "__main__":
    page = update_page(PAGE_PATH.read_text("utf-8"), results.RESULTS_DIRECTORY, PAGE_PATH.parent)
    PAGE_PATH.write_text(page, "utf-8")
