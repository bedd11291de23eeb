"""Stores result rows in a JSON file, with the hardware and versions that produced them."""

import json
import re
from pathlib import Path
from typing import Any

from triton_ops.benchmark.environment import NO_GPU
from triton_ops.benchmark.report import Row

RESULTS_DIRECTORY = Path(__file__).parent / "results"
DRY_RUN_DEVICE = "rehearsal"
MAX_ATTEMPTS = 2  # one interruption may be a timeout; a second is attributed to the case itself


def make_file_name(setup: dict[str, str]) -> str:
    name = "no GPU" if setup["GPU"] == NO_GPU else setup["GPU"]
    return re.sub(r"\W+", "_", name).lower() + ".json"


def read_results(path: Path) -> dict[str, Any]:
    """Return each section in `path`, with its "setup" and its "cases", which are lists of rows."""
    return json.loads(path.read_bytes())


def get_rows(section: dict[str, Any]) -> list[Row]:
    return [row for rows in section["cases"].values() for row in rows]


class Recorder:
    """Saves each case of `section` to `path` at once. Discards the results of another `setup`."""

    def __init__(self, path: Path, section: str, setup: dict[str, str]) -> None:
        self._path = path
        self._sections = read_results(path) if path.exists() else {}
        if self._sections.get(section, {}).get("setup") != setup:
            self._sections[section] = {"setup": setup, "cases": {}}
        self.cases: dict[str, list[Row]] = self._sections[section]["cases"]

    def is_finished(self, case: str) -> bool:
        """Return whether `case` has completed, or has been interrupted `MAX_ATTEMPTS` times."""
        return case in self.cases and not 0 < self.count_interruptions(case) < MAX_ATTEMPTS

    def count_interruptions(self, case: str) -> int:
        return sum(row.get("cut off", 0) for row in self.cases.get(case, []))

    def save(self, case: str, rows: list[Row]) -> None:
        self.cases[case] = [
            {key: round(v, 3) if isinstance(v, float) else v for key, v in row.items()}
            for row in rows
        ]
        # One row per line, so that the file is short and diffs well.
        text = re.sub(r"\n {4}(?: +|(?=}))", "", json.dumps(self._sections, indent=1))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self._path.with_suffix(".new")
        temporary_path.write_text(text + "\n", encoding="utf-8")
        temporary_path.replace(self._path)
