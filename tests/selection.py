"""Test subset selection: a seeded sample, or the tests that an earlier run did not complete."""

import json
import random

import pytest


def sample_tests(items, fraction, seed):
    """Return a `fraction` of `items`, plus those marked `in_every_sample`.

    Each item is seeded by its node ID, so adding a test does not change whether another is sampled.
    """
    return [
        item
        for item in items
        if item.get_closest_marker("in_every_sample")
        or random.Random(f"{seed} {item.nodeid}").random() < fraction
    ]


class ProgressRecorder:
    """Plugin that appends JSON lines to `--progress`: the test count, then each outcome."""

    def __init__(self, config):
        self.path, self.config = config.option.progress, config
        self.worker_id = getattr(config, "workerinput", {}).get("workerid")
        lines = self.path.read_text("utf-8").splitlines() if self.path.exists() else []
        # xdist requires a worker that replaces a crashed one to collect the same tests as the
        # others, so it ignores the records that were appended during this run.
        self.n_initial_records = getattr(config, "workerinput", {}).get(
            "n_initial_records", len(lines)
        )
        self.completed_ids = {
            json.loads(line).get("test") for line in lines[: self.n_initial_records]
        }

    def _append_record(self, **record):
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["n_initial_records"] = self.n_initial_records

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        if self.worker_id in (None, "gw0"):
            self._append_record(planned=len(items))
        self.config.hook.pytest_deselected(
            items=[i for i in items if i.nodeid in self.completed_ids]
        )
        items[:] = [item for item in items if item.nodeid not in self.completed_ids]

    def pytest_runtest_logreport(self, report):
        if self.worker_id is None and (report.when == "call" or not report.passed):
            self._append_record(test=report.nodeid, outcome=report.outcome)
