import runpy
import sys
from pathlib import Path

import pytest

from jaxrl.config.algorithms import BUILT_IN
from jaxrl.config.loading import load_config, to_plain
from jaxrl.config.raw import flatten
from jaxrl.config.validation import OTHER_NAMES

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "config_reference.py"))


def test_every_key_has_a_row():
    page = SCRIPT["render"]()
    for name in BUILT_IN:
        for key in flatten(to_plain(load_config({"algorithm.name": name}))):
            assert f"| `{key}` |" in page
    assert "| `network.dropout` | number ≥ 0, < 1 | `0.0` |" in page
    ppo = page.partition("`name: ppo`")[2].partition("##")[0]
    assert "| `algorithm.gamma` | number ≥ 0, ≤ 1 | `0.99` | The discount" in ppo


def test_other_libraries_names_lead_to_keys_that_exist():
    page = SCRIPT["render"]().partition("## Top level")[2]
    assert [row.ours for row in OTHER_NAMES if f"| `{row.ours}` |" not in page] == [
        "network",
        "",
        "",
    ]


def test_check_notices_a_stale_page(tmp_path, monkeypatch):
    page = tmp_path / "config.md"
    page.write_text(SCRIPT["render"](), encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["config_reference.py", "--check", "--page", str(page)])
    SCRIPT["main"]()
    page.write_text("old")
    with pytest.raises(SystemExit, match="out of date"):
        SCRIPT["main"]()
