"""The manual's algorithms do what it says they do."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl.config.algorithms import BUILT_IN
from tests.small_runs import SMALL
from tests.tiny_envs import Fork, Params, Tiny

PAGE = (Path(__file__).parents[2] / "docs" / "your-algorithm.md").read_text()
CODE = ast.parse("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", PAGE)))


@pytest.fixture
def manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jaxrl": jaxrl, "jax": jax, "jnp": jnp, "gymnasium": gymnasium, "__name__": __name__}
    classes = [node for node in CODE.body if isinstance(node, ast.ClassDef)]
    exec(compile(ast.Module(classes, []), "your-algorithm.md", "exec"), names)
    return SimpleNamespace(**names)


@pytest.mark.parametrize("name", BUILT_IN)
def test_our_algorithms_use_only_names_that_the_manual_lists(name):
    tree = ast.parse((Path(jaxrl.__file__).parent / "algorithms" / f"{name}.py").read_text())
    nodes, known = list(ast.walk(tree)), set(re.findall(r"\w+", PAGE))
    known |= {*BUILT_IN[name].model_fields, *dir(jnp.zeros(1))}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxrl"):
            names = {alias.name for alias in node.names}
            assert names <= set(jaxrl.__all__) or node.module == "jaxrl.config.algorithms"
        # The file's own methods, attributes, heads and columns.
        if isinstance(node, ast.FunctionDef):
            known.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            known.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("replace", "network")):
            known.update(keyword.arg for keyword in node.keywords)
    used = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = [x.attr for x in used if not ast.unparse(x).startswith(("jax.", "jnp.", "optax."))]
    assert ours and set(ours) <= known


@pytest.mark.slow
def test_prioritised_dqn_finds_the_best_route(manual):
    keys = {"gamma": 0.8, "learning_rate": 0.01, "batch_size": 32, "target_period": 20}
    keys |= {"learning_starts": 64, "buffer_size": 1000, "gradient_steps": 1, "epsilon_end": 0.3}
    changes = {"algorithm": keys, "total_steps": 6000}
    run = jaxrl.fit(SMALL, changes, env=Fork, algorithm=manual.PrioritisedDQN)
    assert run.policy({"place": [1, 0], "action_mask": [True, True, False]}) == 0
    # Staying is worth 5, and the first place 4 or 2.
    assert 4 < run.metrics["train/q_value"].dropna().iloc[-50:].mean() < 5.1


class Lock(Tiny):
    """Only 16 right moves in a row pay. A wrong one leads back to the start."""

    @property
    def default_params(self):
        return Params(20)

    def see(self, state, params):
        return jax.nn.one_hot(state.place, 17)

    def move(self, key, state, action, params):
        place = jnp.where(action == state.place % 2, state.place + 1, 0)
        return place, 10.0 * (place == 16), place == 16


@pytest.mark.slow
def test_the_bonus_opens_a_lock_that_plain_ppo_does_not(manual):
    keys = {"name": "ppo", "rollout_steps": 20, "learning_rate": 0.003}
    config = SMALL | {"algorithm": keys, "num_observers": 16, "total_steps": 40_000}
    config["network"] = {"hidden": [32]}
    grid = {"algorithm.bonus_weight": [0, 0.1]}
    runs = jaxrl.sweep(config, seeds=range(3), grid=grid, env=Lock, algorithm=manual.CuriousPPO)
    opened = [run.episodes["return"].iloc[-200:].mean() > 5 for run in runs]
    assert sum(opened[:3]) <= 1 and all(opened[3:])
    assert runs[0].metrics["train/guess_learning_rate"].iloc[0] == pytest.approx(0.003)


@pytest.mark.slow
def test_the_price_keeps_an_episodes_cost_at_its_limit(manual):
    changes = {"algorithm": {"rollout_steps": 40, "learning_rate": 0.003}, "total_steps": 64_000}
    changes |= {"num_observers": 8, "env.workers": 0}
    grid = {"algorithm.cost_limit": [5, 50]}
    runs = jaxrl.sweep(
        SMALL, changes, seeds=[0], grid=grid, env=manual.Road, algorithm=manual.SafePPO
    )
    # Here an episode's return is its cost.
    limited, free = (run.episodes["return"].iloc[-1000:].mean() for run in runs)
    assert 4 < limited < 5.5 and free > 19
