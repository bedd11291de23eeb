"""Reading and writing of tuning tables: JSON files of configs with their keys and provenance."""

import functools
import json
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

SCHEMA = 1
ARCH = re.compile(r"sm_\d+|gfx[0-9a-f]+|interpreter")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
Entry = dict[str, Any]
_KEY_FIELDS = ("kernel", "variant", "dtype", "arch")
_FIELD_TYPES = dict.fromkeys(_KEY_FIELDS, str) | dict.fromkeys(("sizes", "config", "source"), dict)


class TableError(ValueError):
    """A tuning table is unreadable or invalid. The file is not modified."""


@functools.cache
def get_shipped_directory() -> Path:
    """Return `autotune_configs/`: inside the package in a wheel, and beside it in a checkout."""
    is_wheel = (_PACKAGE_DIRECTORY / "autotune_configs/defaults.json").is_file()
    return (_PACKAGE_DIRECTORY if is_wheel else _PACKAGE_DIRECTORY.parent) / "autotune_configs"


def get_user_directory() -> Path:
    # Triton runs only on Linux, so the platform's cache directory is the XDG one.
    cache_directory = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return _expand_path(os.environ.get("TRITON_OPS_CONFIG_DIR") or f"{cache_directory}/triton_ops")


@functools.cache  # called for every new shape
def _expand_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def find_tables(directory: Path) -> list[Path]:
    """Return the tables in `directory` by priority, and warn of misnamed or misplaced ones."""
    try:
        paths = sorted(directory.iterdir())
    except FileNotFoundError:  # a sweep creates it
        return []
    except OSError as error:
        warnings.warn(f"the tuning tables in {directory} are ignored: {error}", stacklevel=1)
        return []
    table_paths = [path for path in paths if path.suffix.lower() == ".json"]
    for path in paths:
        if path in table_paths or path.name.startswith("."):  # such as a sweep's lock file
            continue
        if os.path.isdir(path):
            if any(ARCH.fullmatch(nested.stem) for nested in path.glob("*.json")):
                message = f"the tables in {path} are ignored: move them to {directory}"
                warnings.warn(message, stacklevel=1)
        elif ".json" in path.name.lower() or ARCH.fullmatch(path.stem):
            message = f"{path} is ignored: a table's name must end in .json"
            warnings.warn(message, stacklevel=1)
    # A file that a sweep wrote takes priority over any copy of it.
    return sorted(
        table_paths, key=lambda path: (not ARCH.fullmatch(path.stem), path.suffix != ".json")
    )


def get_exact_fields(entry: Entry) -> tuple[str, ...]:
    """Return the fields of `entry` that must match a call exactly."""
    return tuple(entry[field] for field in _KEY_FIELDS)


def get_entry_key(entry: Entry) -> tuple[Any, ...]:
    """Return the key of `entry`. Entries with equal keys apply to the same calls."""
    return get_exact_fields(entry), tuple(sorted(entry["sizes"].items()))


def read_table(path: Path) -> list[Entry]:
    try:
        table = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise TableError(f"the tuning table {path} cannot be read: {error}") from error
    schema = table.get("schema") if isinstance(table, dict) else None
    if isinstance(schema, int) and schema > SCHEMA:
        raise TableError(
            f"the tuning table {path} has schema {schema}, and this release reads up to {SCHEMA}; "
            "upgrade triton_ops"
        )
    if schema != SCHEMA or not isinstance(table.get("entries"), list):
        raise TableError(f"the tuning table {path} is invalid: it must have a schema and entries")
    for position, entry in enumerate(table["entries"], 1):
        if message := _get_schema_error(entry):
            raise TableError(f"the tuning table {path} is invalid: entry {position} {message}")
    return table["entries"]


def _get_schema_error(entry: Any) -> str | None:
    for field, field_type in _FIELD_TYPES.items():
        if not isinstance(entry, dict) or not isinstance(entry.get(field), field_type):
            return f"must have the field {field!r}, of type {field_type.__name__}"
    for field, minimum in (("sizes", 1), ("config", 0)):
        for name, value in entry[field].items():
            if type(value) is not int or not minimum <= value < 2**63:
                return f"must have an int in [{minimum}, 2**63) as {field}.{name}, got {value!r}"
    return None


def merge_entries(path: Path, new_entries: Iterable[Entry]) -> None:
    """Add `new_entries` to the table at `path`, atomically and under a file lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path = path.resolve()  # preserves a symlink to a table in a repository
    with FileLock(path.with_name(f".{path.name}.lock")):
        old_entries = read_table(path) if path.exists() else []
        entries = {get_entry_key(entry): entry for entry in (*old_entries, *new_entries)}
        # One entry per line, sorted, for readable diffs.
        lines = ",\n".join(f"  {json.dumps(entries[key])}" for key in sorted(entries))
        temporary_path = path.with_name(f".{path.name}.new")
        with open(temporary_path, "w", encoding="utf-8") as file:
            file.write(f'{{\n "schema": {SCHEMA},\n "entries": [\n{lines}\n ]\n}}\n')
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
