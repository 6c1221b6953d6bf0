import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import InputError
from jaxrl.studies.grid import checked_seeds, grid_points


@pytest.mark.parametrize(
    ("given_seeds", "seeds"),
    [("0-2", [0, 1, 2]), ("7, 1,3-4", [7, 1, 3, 4]), (range(2), [0, 1]), (np.array([5]), [5])],
)
def test_seeds_are_read(given_seeds, seeds):
    assert checked_seeds(given_seeds) == seeds


@pytest.mark.parametrize(
    "seeds", ["", "3-1", "-1", "a", "1,1", "0-2,2", "0-99999999999", 5, [], [1.5], [True], [2**32]]
)
def test_bad_seeds_are_refused(seeds):
    with pytest.raises(InputError, match="seeds: "):
        checked_seeds(seeds)


def test_a_grid_has_every_combination_under_a_readable_name():
    grid = {"network.hidden": [[8, 8], []], "algorithm": {"learning_rate": ["1e-3", 0.01]}}
    points = grid_points("cartpole", {"total_steps": 7}, grid)
    configs = [point.config for point in points]
    assert [(c.network.hidden, c.algorithm.learning_rate, c.total_steps) for c in configs] == [
        ((8, 8), 0.001, 7),
        ((8, 8), 0.01, 7),
        ((), 0.001, 7),
        ((), 0.01, 7),
    ]
    assert points[0].folder == "algorithm.learning_rate=0.001,network.hidden=8x8"


_AWKWARD = ["../up", "a/b", "a_b", "A_b", "1", "8x8", "true", "x" * 300, "x" * 301, "<b>", "\0"]


@given(st.lists(st.text(min_size=1) | st.sampled_from(_AWKWARD), min_size=1, unique=True))
def test_folders_are_safe_and_distinct_whatever_the_values(texts):
    values = [[f"{text}!"] for text in texts] + [[1], [8, 8], [True]]
    folders = [point.folder for point in grid_points({}, {}, {"env.params.x": values})]
    assert len({folder.casefold() for folder in folders}) == len(values)
    assert all(re.fullmatch(r"env\.params\.x=[\w.=+-]{1,87}", f, re.ASCII) for f in folders)


def test_text_that_looks_alike_gets_folders_of_its_own():
    points = grid_points({}, {}, {"env.id": _AWKWARD})
    assert len({point.folder.casefold() for point in points}) == len(_AWKWARD)
    assert not any("/" in point.folder or len(point.folder) > 100 for point in points)


def test_a_secret_is_in_no_name():
    (point,) = grid_points({}, {}, {"env.params.api_key": ["hunter2"]})
    assert "hunter2" not in point.folder + point.label


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ({"algorithm.gamma": [0.9, 7]}, "gamma"),
        ({"algorithm.gama": [0.9]}, "gamma"),
        ({"algorithm.gamma": [0.9, "9e-1"]}, "more than once"),
        ({"algorithm.gamma": 0.9}, "list of values"),
        ({"algorithm.gamma": []}, "list of values"),
        ({"algorithm.gamma": "0.9..1"}, "trials"),
        ({"seed": [1, 2]}, "--seeds"),
        ({"total_steps": [1, 2]}, "both varied and overridden"),
    ],
)
def test_bad_grids_are_refused(grid, cause):
    with pytest.raises(InputError, match=cause):
        grid_points("cartpole", {"total_steps": 7}, grid)
