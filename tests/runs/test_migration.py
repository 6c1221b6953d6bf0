"""A config of format 1 still means what it meant when it was trained."""

import json
import math
from pathlib import Path

from jaxrl.config.arguments import as_text
from jaxrl.config.loading import load_config, to_yaml
from jaxrl.config.secrets import reveal
from jaxrl.runs.migration import upgraded_config

FIRST = {"format_version": 1}


def each_reading(stored, folder):
    """From a run's file, a checkpoint's notes and a study's list of points."""
    (folder / "config.yaml").write_text(to_yaml(stored))
    plain = json.loads(json.dumps(upgraded_config(stored, FIRST), allow_nan=False))
    yield load_config(
        folder / "config.yaml", imports=False, upgrade=lambda x: upgraded_config(x, FIRST)
    )
    yield load_config(plain, imports=False)
    yield load_config(as_text(plain), imports=False)


def test_values_keep_the_types_that_they_had(tmp_path):
    stored = {"cap": "inf", "n": ["12"], "label": "007", "ticker": {"py:str": "7203"}}
    stored |= {"goal": {"py:tuple": [3, {"py:str": "3"}]}, "file": {"py:path": "${env:A}"}}
    meant = {"cap": math.inf, "n": [12], "label": "007", "ticker": "7203"}
    meant |= {"goal": (3, "3"), "file": Path("${env:A}")}
    keys = {
        "env": {"id": "gymnasium:Shop-v0", "params": stored, "wrappers": [{"a:B": stored}]},
        "algorithm": {"name": "mine:Mine", "cap": "-inf", "data": "2024.10"},
        "logging": {"options": {"mine": {"patience": "inf"}}},
    }
    for config in each_reading(keys, tmp_path):
        assert reveal(config.env.params, "env.params") == config.env.named_wrappers()[0][1] == meant
        assert (config.algorithm.cap, config.algorithm.data) == (-math.inf, "2024.10")
        assert config.logging.options == {"mine": {"patience": math.inf}}


def test_text_that_looks_like_an_interpolation_is_still_text(tmp_path):
    params = {"a": "${b}", "c": ["$${b}", "${env:HOME}", "$${env:HOME}"], "d": "${left_out}"}
    keys = {"label": "${x}", "env": {"id": "gymnasium:Shop-v0", "params": params}}
    for config in each_reading(keys, tmp_path):
        assert load_config(config).label == "${x}"
        assert reveal(load_config({"env": config.env}).env.params, "env.params") == params
