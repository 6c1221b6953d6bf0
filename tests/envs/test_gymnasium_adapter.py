import importlib.util
import os
import signal
import sys
import threading
from contextlib import closing

import gymnasium
import numpy as np
import psutil
import pytest

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.registry import make_env
from jaxrl.support.errors import InputError, TrainingError
from tests.envs.python_envs import Walk, env_id


@pytest.mark.parametrize("workers", [0, 2])
def test_records_are_what_gymnasium_gives_one_environment_at_a_time(workers):
    env = make_env(EnvConfig(id="gymnasium:CartPole-v1", time_limit=12, workers=workers))
    actions = np.random.default_rng(0).integers(2, size=(60, 3), dtype=np.int32)
    with closing(env.pool(3)) as pool:
        first = pool.start(0, np.array([5, 6, 7]), restarts=True)
        ticks = np.stack([pool.step(0, [row]) for row in actions])
    for observer in range(3):
        alone = gymnasium.make("CartPole-v1", max_episode_steps=12)
        seen, _ = alone.reset(seed=5 + observer)
        assert (env.view(first["now"]).observation[observer] == seen).all()
        for action, record in zip(actions[:, observer], ticks[:, observer], strict=True):
            seen, reward, terminated, truncated, _ = alone.step(action)
            assert (env.view(record["next"]).observation == seen).all()
            flags = (record["reward"], record["terminated"], record["done"])
            assert flags == (reward, terminated, terminated or truncated)
            seen = alone.reset()[0] if terminated or truncated else seen
            assert (env.view(record["now"]).observation == seen).all()
    assert 0 < ticks["terminated"].sum() < ticks["done"].sum()


def test_a_worker_takes_a_class_with_no_module_outlives_ctrl_c_and_is_missed_when_killed():
    class InANotebook(Walk):
        pass

    gymnasium.register("InANotebook-v0", InANotebook)
    env = make_env(EnvConfig(id="gymnasium:InANotebook-v0", workers=1))
    idle = np.zeros((2, 1), np.float32)
    with closing(env.pool(2, ["has_jax", "process"])) as pool:
        pool.start(0, np.arange(2), restarts=True)
        has_jax, process = pool.step(0, [idle])["info"][0].tolist()
        process = int(process)
        assert not has_jax
        assert process in [child.pid for child in psutil.Process().children()]
        os.kill(process, signal.SIGINT)
        assert pool.step(0, [idle])["info"]["process"][0] == process
        os.kill(process, signal.SIGKILL)
        with pytest.raises(TrainingError, match=f"process {process} was killed by signal 9"):
            pool.step(0, [idle])
    assert not psutil.pid_exists(process)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_is_named_with_its_line(workers, tmp_path):
    fuse = tmp_path / "fuse"
    env = make_env(EnvConfig(id=env_id("Walk"), params={"fuse": str(fuse)}, workers=workers))
    with closing(env.pool(1)) as pool:
        pool.start(0, np.arange(1), restarts=True)
        fuse.write_text("raise")
        with pytest.raises(TrainingError, match=r"RuntimeError: the fuse blew \(.*python_envs.py"):
            pool.step(0, [np.zeros((1, 1), np.float32)])


def test_a_missing_package_is_named_with_the_line_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(InputError, match=r"pip install ale-py$"):
        make_env(EnvConfig(id="gymnasium:ALE/Pong-v5"))
    monkeypatch.setitem(sys.modules, "gymnasium.envs.mujoco.hopper_v5", None)
    with pytest.raises(InputError, match=r'pip install "gymnasium\[mujoco\]"$'):
        make_env(EnvConfig(id="gymnasium:Hopper-v5"))


def test_a_worker_knows_every_id_and_keeps_jax_off_the_gpu(monkeypatch):
    class Inner(Walk):
        def step(self, action):
            return *super().step(action)[:4], {"on_cpu": os.environ["JAX_PLATFORMS"] == "cpu"}

    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    gymnasium.register("Inner-v0", Inner, max_episode_steps=3)
    gymnasium.register("Outer-v0", lambda: gymnasium.make("Inner-v0"))
    lock = threading.Lock()
    gymnasium.register("Unpicklable-v0", lambda: lock and Walk())
    env = make_env(EnvConfig(id="gymnasium:Outer-v0", workers=1))
    assert env.limit == 3
    with closing(env.pool(1, ["on_cpu"])) as pool:
        pool.start(0, np.arange(1), restarts=True)
        assert pool.step(0, [np.zeros((1, 1), np.float32)])["info"]["on_cpu"] == 1
    with (
        closing(make_env(EnvConfig(id="gymnasium:Unpicklable-v0", workers=1)).pool(1)) as pool,
        pytest.raises(TrainingError, match=r"cannot be pickled .* set env\.workers to 0"),
    ):
        pool.start(0, np.arange(1), restarts=True)


def test_limits_come_from_the_registry_the_arguments_or_the_config():
    def limit(**keys):
        return make_env(EnvConfig(id="gymnasium:CartPole-v1", **keys)).limit

    assert limit() == limit(time_limit=900) == 500
    assert limit(params={"max_episode_steps": 900}) == 900
    assert limit(params={"max_episode_steps": "900"}) == 900
    assert limit(time_limit=7) == 7


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"id": "gymnasium:CartPol-v1"}, "env.id: .*CartPole"),
        ({"id": "gymnasium:no_such_module:Env-v0"}, "cannot import 'no_such_module'"),
        ({"id": "gymnasium:CartPole-v1", "params": {"mass": 2}}, "env.params: .*mass"),
        ({"id": env_id("Wordy")}, "holds a Text"),
        ({"id": "CartPole-v1", "workers": 2}, "env.workers: .* env.id=gymnasium:CartPole-v1"),
        ({"id": "CartPole-v1", "wrappers": ["a:B"]}, "env.wrappers: only a Gymnasium"),
        ({"id": "Blackjack-v1"}, "Use env.id=gymnasium:Blackjack-v1$"),
        ({"id": "gym:Blackjack-v1"}, "Use env.id=gymnasium:Blackjack-v1$"),
        ({"id": "ALE/Pong-v5"}, "pip install ale-py`, use env.id=gymnasium:ALE/Pong-v5$"),
        ({"id": "tests.envs.python_envs:Walk-v0"}, f"Use env.id={env_id('Walk')}$"),
        ({"id": "gymnasium:tests.envs.python_envs:env_id"}, "env.id=tests.envs.python_envs:env_id"),
        ({"id": "gymnasium:Theirs-v0"}, "env.id=gymnasium:its_module:Theirs-v0"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        make_env(EnvConfig(**keys))


def test_a_worker_takes_a_class_from_a_module_that_was_loaded_by_its_path(tmp_path, monkeypatch):
    source = "from tests.envs.python_envs import Walk\nclass Mine(Walk): reward = lambda *_: 7\n"
    (tmp_path / "elsewhere.py").write_text(source)
    spec = importlib.util.spec_from_file_location("elsewhere", tmp_path / "elsewhere.py")
    monkeypatch.setitem(sys.modules, "elsewhere", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    with closing(make_env(EnvConfig(workers=1), module.Mine).pool(1)) as pool:
        pool.start(0, np.arange(1), restarts=True)
        assert pool.step(0, [np.zeros((1, 1), np.float32)])["reward"] == 7
