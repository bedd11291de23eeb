"""Explains, for `triton-ops configs`, which entries of the user's tables the calls use."""

import collections
from collections.abc import Iterator, Mapping

from ..runtime import configs, tables
from ..runtime.configs import ConfigChoice, TuningKey


def _explain_entry(
    entry: tables.Entry, arch: str, choices: Mapping[TuningKey, ConfigChoice]
) -> str:
    if any(choice.entry is entry for choice in choices.values()):
        return "used"
    if entry["arch"] != arch:
        return f"unused: arch is {entry['arch']}, not {arch}"
    if not (keys := [key for key in choices if key.kernel == entry["kernel"]]):
        return "unused: no call runs the kernel"
    for field in ("dtype", "variant"):
        if not (keys := [key for key in keys if getattr(key, field) == entry[field]]):
            return f"unused: no call of {entry['kernel']} has the {field} {entry[field]!r}"
    if not any(configs.is_near(entry, key) for key in keys):
        return f"unused: no call's sizes are within a factor of {configs.MAX_SIZE_RATIO}"
    return "unused: another entry is nearer, or the config is invalid for the call's shape"


def describe_table_usage(arch: str, choices: Mapping[TuningKey, ConfigChoice]) -> Iterator[str]:
    """Yield lines that count the used entries of each user table, and the unused by reason."""
    directory = tables.get_user_directory()
    counts = collections.Counter(
        (path, _explain_entry(entry, arch, choices))
        for matches in configs.load_index(directory).values()
        for entry, path in matches
    )
    if not counts:
        yield f"There are no usable table entries in {directory}."
    for (path, explanation), count in sorted(counts.items()):
        yield f"{path}: {count} {'entry' if count == 1 else 'entries'} {explanation}"
