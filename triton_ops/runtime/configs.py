"""Config selection. The priority is: an override, user tables, shipped tables, the default.

Nothing is timed here, so all processes with the same tables select the same config.
"""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import tables
from .config_types import Config, MatmulConfig, RowConfig, TiledConfig
from .tables import Entry

DEFAULTS_FILENAME = "defaults.json"
MAX_SIZE_RATIO = 4  # beyond this size ratio, an entry is no better than the default
SATURATING_ROWS = 8192  # above this, the row count does not affect the best config
# The kernel name and config fields of each active `override` block.
overrides: dict[object, tuple[str, dict[str, int]]] = {}


class TuningKey(NamedTuple):
    """The lookup key of a config, apart from the GPU architecture."""

    kernel: str
    default_key: str  # selects the default config
    suffix: str  # the other properties that affect the kernel's workload
    tensor_dtype: torch.dtype
    n_cols: int
    n_rows: int | None  # None if the config determines a row's summation order

    @property
    def variant(self) -> str:
        return f"{self.default_key} {self.suffix}".strip()

    @property
    def dtype(self) -> str:
        return str(self.tensor_dtype).removeprefix("torch.")

    @property
    def sizes(self) -> dict[str, int]:
        return {**({"n_rows": self.n_rows} if self.n_rows else {}), "n_cols": self.n_cols}


class ConfigChoice(NamedTuple):
    config: Any
    reason: str
    entry: Entry | None = None  # the table entry that supplied the config


@functools.cache
def load_defaults() -> dict[tuple[str, str], Any]:
    """Return the default configs by (kernel, default key)."""
    defaults, config_types = {}, (Config, RowConfig, MatmulConfig, TiledConfig)
    for entry in tables.read_table(tables.get_shipped_directory() / DEFAULTS_FILENAME):
        config_type = next(cls for cls in config_types if entry["config"].keys() <= {*cls._fields})
        defaults[entry["kernel"], entry["variant"]] = config_type(**entry["config"])
    return defaults


@functools.cache
def load_index(directory: Path) -> dict[tuple[Any, ...], list[tuple[Entry, Path]]]:
    """Return the table entries in `directory` by (kernel, normalized variant, dtype, arch)."""
    index, first_seen = defaultdict(list), dict[Any, tuple[Entry, Path]]()
    defaults_path = tables.get_shipped_directory() / DEFAULTS_FILENAME
    for path in tables.find_tables(directory):
        try:
            entries = tables.read_table(path) if path != defaults_path else []
        except tables.TableError as error:
            # Tables only affect speed, so an invalid one must not stop a training run.
            warnings.warn(f"{error}; the table is ignored", stacklevel=1)
            continue
        reasons = []
        for entry in entries:
            key = tables.get_entry_key(entry)
            first_entry, first_path = first_seen.setdefault(key, (entry, path))
            if first_path != path:
                reasons.append(f"{first_path.name} has the same key and takes priority")
            elif first_entry is not entry:
                reasons.append(f"it duplicates an earlier {entry['kernel']} at {entry['sizes']}")
            elif reason := _get_validation_error(entry):
                reasons.append(reason)
            else:
                kernel, variant, dtype, arch = tables.get_exact_fields(entry)
                index[kernel, _normalize_variant(variant), dtype, arch].append((entry, path))
        for reason in dict.fromkeys(reasons):
            warnings.warn(f"an entry of {path} is ignored: {reason}", stacklevel=1)
    return dict(index)


def _get_validation_error(entry: Entry) -> str | None:
    """Return why `entry` cannot match any call, or None if it can."""
    kernel, default_key = entry["kernel"], entry["variant"].partition(" ")[0]
    if (kernel, default_key) not in load_defaults():
        return f"there is no kernel {kernel!r} with a variant that starts with {default_key!r}"
    if str(getattr(torch, entry["dtype"], None)) != f"torch.{entry['dtype']}":
        return f"dtype must be a name such as 'bfloat16', got {entry['dtype']!r}"
    if not tables.ARCH.fullmatch(entry["arch"]):
        return f"arch must be a name such as 'sm_90', got {entry['arch']!r}"
    if entry["sizes"].keys() - {"n_rows", "n_cols"}:
        return f"the keys of sizes must be n_rows or n_cols, got {list(entry['sizes'])}"
    return None


def is_near(entry: Entry, tuning_key: TuningKey) -> bool:
    """Return whether each size of `entry` is within `MAX_SIZE_RATIO` of `tuning_key`'s."""
    for name, size in tuning_key.sizes.items():
        pair = size, entry["sizes"].get(name, size)
        low, high = sorted(min(n, SATURATING_ROWS) if name == "n_rows" else n for n in pair)
        if high > MAX_SIZE_RATIO * low:
            return False
    return True


def _normalize_variant(variant: str) -> tuple[str, ...]:
    return tuple(sorted(variant.lower().split()))


def _find_entries(directory: Path, tuning_key: TuningKey, arch: str) -> list[tuple[Entry, Path]]:
    """Return the entries that match `tuning_key`, and warn of mistakes in untimed entries."""
    key = tuning_key.kernel, _normalize_variant(tuning_key.variant), tuning_key.dtype, arch
    candidates = load_index(directory).get(key, [])
    matches = [
        (entry, path) for entry, path in candidates if entry["variant"] == tuning_key.variant
    ]
    for entry, path in matches or candidates:
        if entry["source"].get("kind") == "timed":  # a sweep wrote its key, so it has no typo
            continue
        if not matches:
            reason = f"its variant is {entry['variant']!r}, the call's is {tuning_key.variant!r}"
            warnings.warn(f"an entry of {path} is ignored: {reason}", stacklevel=1)
        elif "n_rows" in entry["sizes"] and tuning_key.n_rows is None:
            reason = f"{tuning_key.kernel} uses one config for all row counts"
            warnings.warn(f"n_rows in an entry of {path} is ignored: {reason}", stacklevel=1)
    return matches


def replace_fields(default: Any, fields: dict[str, int]) -> Any:
    """Return `default` with `fields` replaced, or None if that config is invalid for its kernel."""
    if any(name not in default._fields or type(value) is not int for name, value in fields.items()):
        return None
    config = default._replace(**fields)
    loops_over_rows = getattr(default, "programs_per_multiprocessor", 0)
    if loops_over_rows and not config.programs_per_multiprocessor:
        return None
    return config if config.is_valid() else None


def choose_config(tuning_key: TuningKey, arch: str, fits: Callable[[Any], bool]) -> ConfigChoice:
    """Select the config for `tuning_key` on `arch`.

    `fits(config)` returns whether a config supports the actual shape. The default config must.
    """
    kernel, sizes = tuning_key.kernel, tuning_key.sizes
    default = load_defaults()[kernel, tuning_key.default_key]
    for overridden_kernel, fields in reversed(list(overrides.values())):
        if overridden_kernel == kernel:
            if not ((config := replace_fields(default, fields)) and fits(config)):
                raise ValueError(f"the override {fields} does not fit {kernel} at {sizes}")
            return ConfigChoice(config, "an override")

    def compute_distance(match: tuple[Entry, Path]) -> float:
        return sum(abs(math.log(match[0]["sizes"].get(name, n) / n)) for name, n in sizes.items())

    for directory in (tables.get_user_directory(), tables.get_shipped_directory()):
        matches = _find_entries(directory, tuning_key, arch)
        nearby = [(entry, path) for entry, path in matches if is_near(entry, tuning_key)]
        for entry, path in sorted(nearby, key=compute_distance):
            config = replace_fields(default, entry["config"])
            if config is None:
                message = f"{path} has a config that is invalid for {kernel}: {entry['config']}"
                warnings.warn(message, stacklevel=1)
            elif fits(config):
                reason = f"{entry['source'].get('kind')} at {entry['sizes']} in {path}"
                return ConfigChoice(config, reason, entry)
    return ConfigChoice(default, "the untimed default")


def join_present_fields(named_tuple: Any) -> str:
    """Join the names of the non-None fields of `named_tuple`, for a `TuningKey.suffix`."""
    return " ".join(name for name, value in named_tuple._asdict().items() if value is not None)
