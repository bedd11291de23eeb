"""Tuning tables, and the order in which a config is looked up."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import triton_ops
from triton_ops.runtime import configs, tables
from triton_ops.runtime.configs import TuningKey

TUNING_KEY = TuningKey("bias_act_forward", "large", "gelu", torch.bfloat16, n_cols=1000, n_rows=100)


def make_entry(num_warps, n_rows=100, n_cols=1000, **overrides):
    return {
        "kernel": "bias_act_forward",
        "variant": "large gelu",
        "dtype": "bfloat16",
        "arch": "sm_90",
        "sizes": {"n_rows": n_rows, "n_cols": n_cols},
        "config": {"num_warps": num_warps},
        "source": {"kind": "timed"},
    } | overrides


def choose_num_warps(fits=lambda config: True):
    configs.load_index.cache_clear()
    return configs.choose_config(TUNING_KEY, "sm_90", fits).config.num_warps


@pytest.fixture
def path(tables_directory):
    return tables_directory / "sm_90.json"


def test_choose_config_prefers_override_user_shipped_default(path, monkeypatch, tmp_path_factory):
    assert choose_num_warps() == 4
    shipped_directory = tmp_path_factory.mktemp("shipped")
    monkeypatch.setattr(tables, "get_shipped_directory", lambda: shipped_directory)
    tables.merge_entries(shipped_directory / "sm_90.json", [make_entry(1)])
    assert choose_num_warps() == 1
    tables.merge_entries(path, [make_entry(2, n_rows=300)])
    assert choose_num_warps() == 2
    with triton_ops.override("bias_act_forward", num_warps=8):
        assert choose_num_warps() == 8
    assert choose_num_warps() == 2


@pytest.mark.parametrize(
    "change",
    [{"kernel": "broadcast_map"}, {"variant": "large"}, {"dtype": "float16"}, {"arch": "sm_80"}],
    ids=str,
)
def test_choose_config_requires_exact_fields_to_match(change, path):
    tables.merge_entries(path, [make_entry(8, **change)])
    assert choose_num_warps() == 4


def test_choose_config_selects_nearest_entry_that_fits(path):
    tables.merge_entries(
        path, [make_entry(1, n_rows=30), make_entry(2, n_rows=300), make_entry(8, n_cols=3900)]
    )
    assert choose_num_warps() == 2
    assert choose_num_warps(lambda config: config.num_warps != 2) == 1
    assert choose_num_warps(lambda config: False) == 4


@pytest.mark.parametrize("config", [{"num_warps": 3}, {"warps": 4}, {"tile_bytes": 16}], ids=str)
def test_choose_config_warns_and_skips_invalid_config(config, path):
    tables.merge_entries(path, [make_entry(0, config=config), make_entry(2, n_rows=50)])
    with pytest.warns(UserWarning, match="sm_90.json has a config"):
        assert choose_num_warps() == 2
    with pytest.raises(ValueError, match="is not a valid config for"):
        triton_ops.override("bias_act_forward", **config).__enter__()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot be read"),
        ('{"schema": 1, "entries": [', "cannot be read"),
        ("[]", "invalid"),
        pytest.param("[" * 2000 + "]" * 2000, "(cannot be read|invalid)", id="nested"),
        pytest.param(
            json.dumps({"schema": 1, "entries": [make_entry(4, n_cols=10**400)]}),
            r"2\*\*63\) as sizes.n_cols",
            id="huge",
        ),
        ('{"schema": 1, "entries": [{"kernel": "a"}]}', "entry 1 must have the field 'variant'"),
        (json.dumps({"schema": 1, "entries": [make_entry(4, n_rows=0)]}), r"in \[1, .*got 0"),
        ('{"schema": 2}', "upgrade triton_ops"),
    ],
)
def test_invalid_table_is_reported_and_not_overwritten(text, message, path):
    path.write_text(text)
    with pytest.warns(UserWarning, match=f"sm_90.json.*{message}"):
        assert choose_num_warps() == 4
    with pytest.raises(tables.TableError, match=f"sm_90.json.*{message}"):
        tables.merge_entries(path, [make_entry(8)])
    assert path.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_table_accepts_bom_and_crlf(encoding, path):
    text = json.dumps({"schema": 1, "entries": [make_entry(8)]}, indent=4)
    path.write_text(text, encoding, newline="\r\n")
    assert choose_num_warps() == 8


def test_choose_config_ignores_entry_with_distant_sizes(path):
    tables.merge_entries(
        path, [make_entry(1, n_rows=20), make_entry(2, n_rows=500), make_entry(8, n_cols=4100)]
    )
    assert choose_num_warps() == 4


def test_table_takes_priority_over_its_copy(path):
    tables.merge_entries(path, [make_entry(2)])
    tables.merge_entries(path.with_name("sm_90 - Copy.json"), [make_entry(8)])
    with pytest.warns(UserWarning, match=r"Copy\.json is ignored: sm_90\.json has the same key"):
        assert choose_num_warps() == 2


@pytest.mark.parametrize(
    "change",
    [
        {"kernel": "gelu"},
        {"variant": "gelu"},
        {"dtype": "half"},
        {"arch": "sm90"},
        {"sizes": {"rows": 1}},
    ],
    ids=str,
)
def test_load_index_warns_of_unmatchable_entry(change, path):
    tables.merge_entries(path, [make_entry(8, **change)])
    with pytest.warns(UserWarning, match=f"ignored: .*{next(iter(change))}"):
        assert choose_num_warps() == 4


def test_find_tables_ignores_extension_case(path):
    tables.merge_entries(path.with_name("custom.JSON"), [make_entry(8)])
    assert choose_num_warps() == 8


@pytest.mark.parametrize("name", ["custom.json.txt", "custom.jsonl", "sm_90", "nested/sm_90.json"])
def test_find_tables_warns_of_misnamed_or_nested_table(name, tables_directory):
    tables.merge_entries(tables_directory / name, [make_entry(8)])
    with pytest.warns(UserWarning, match=f"{name.partition('/')[0]} (is|are) ignored"):
        assert choose_num_warps() == 4


def test_find_tables_warns_if_directory_is_a_file(path, monkeypatch):
    tables.merge_entries(path, [make_entry(8)])
    monkeypatch.setenv("TRITON_OPS_CONFIG_DIR", str(path))
    with pytest.warns(UserWarning, match="sm_90.json are ignored.*Not a directory"):
        assert choose_num_warps() == 4


@pytest.mark.filterwarnings("error")
def test_find_tables_skips_lock_and_unrelated_files_silently(path):
    tables.merge_entries(path, [make_entry(8), make_entry(2, variant="large relu")])
    path.with_name("README.md").touch()
    assert choose_num_warps() == 8


@pytest.mark.parametrize("variant", ["large GELU", "large  gelu", "large gelu "])
def test_choose_config_warns_of_misspelled_variant(variant, path):
    tables.merge_entries(path, [make_entry(8, variant=variant, source={"kind": "untimed"})])
    with pytest.warns(UserWarning, match=f"sm_90.json .*{variant!r}.*'large gelu'"):
        assert choose_num_warps() == 4


def test_load_index_warns_of_duplicate_entry(path):
    path.write_text(json.dumps({"schema": 1, "entries": [make_entry(8), make_entry(2)]}))
    with pytest.warns(UserWarning, match="sm_90.json is ignored: it duplicates"):
        assert choose_num_warps() == 8


def test_choose_config_warns_of_ignored_n_rows(path):
    tables.merge_entries(path, [make_entry(8, source={"kind": "untimed"})])
    configs.load_index.cache_clear()
    with pytest.warns(UserWarning, match="n_rows in an entry of .*sm_90.json"):
        choice = configs.choose_config(
            TUNING_KEY._replace(n_rows=None), "sm_90", lambda config: True
        )
    assert choice.config.num_warps == 8


def test_merge_entries_keeps_concurrent_writes(path):
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda n: tables.merge_entries(path, [make_entry(8, n_rows=n)]), range(1, 17))
        )
    tables.merge_entries(path, [make_entry(2, n_rows=16)])
    assert tables.read_table(path) == [
        *(make_entry(8, n_rows=n) for n in range(1, 16)),
        make_entry(2, n_rows=16),
    ]


def test_merge_entries_is_atomic(path, monkeypatch):
    tables.merge_entries(path, [make_entry(8)])
    monkeypatch.setattr("os.fsync", lambda descriptor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tables.merge_entries(path, [make_entry(2)])
    assert tables.read_table(path) == [make_entry(8)]


def test_shipped_entries_record_their_source():
    paths = tables.get_shipped_directory().glob("*.json")
    entries = [entry for path in paths for entry in tables.read_table(path)]
    assert entries
    for entry in entries:
        assert entry["arch"] != "interpreter"
        source = entry["source"]
        assert source == {"kind": "untimed"} or {"gpu", "torch", "triton", "time"} <= source.keys()
