"""The table of suites: what is run, and the ratios that are judged."""

import math
from typing import Any, NamedTuple

from benchmarks.workloads import OFF_POLICY, ROBOTS, SHAPES, TEAM, reinforce


class Case(NamedTuple):
    trainer: str
    """A module in `trainers`, or "python" for a whole command, which is timed."""
    job: dict[str, Any]

    @property
    def tiny(self) -> dict[str, Any]:
        if self.job["algorithm"] in ("sac", "dqn"):
            return {"steps": 300, "block": 100}
        return {"observers": 4, "ticks": 16, "steps": 8192, "block": 1024}


class Ratio(NamedTuple):
    name: str
    cases: list[tuple[str, ...]]
    """A geometric mean over these: the first case of each, over the highest of the others."""
    least: float = 0
    most: float = math.inf
    figure: str = "speed"


class Suite(NamedTuple):
    method: str
    cases: dict[str, Case]
    ratios: list[Ratio]


def _each(trainers: tuple[str, ...], jobs: dict[str, Any]) -> dict[str, Case]:
    return {f"{name}, {who}": Case(who, job) for name, job in jobs.items() for who in trainers}


def _against(name: str, *rivals: str) -> tuple[str, ...]:
    return tuple(f"{name}, {who}" for who in ("jaxrl", *rivals))


def _ours(job: dict[str, Any], **more: Any) -> Case:
    return Case("jaxrl", job | more)


def _command(*arguments: str, **more: Any) -> Case:
    return Case("python", {"arguments": arguments, "before": arguments} | more)


def _ratio(above: str, below: str, **more: Any) -> Ratio:
    return Ratio(f"{above} / {below}", [(above, below)], **more)


_CARTPOLE = ("-m", "jaxrl.train", "--config", "cartpole")
_OWN = ("-m", "benchmarks.own_task")
_SHORT = reinforce(1024, 6e6, short=True)
_SILENT = {"logging.sinks": [], "monitor.enabled": False}
_EVERYTHING = {"logging.sinks": ["console", "tensorboard", "wandb"]}
_CALLBACKS = ("episodes", "episode", "trajectory", "steps", "step")
_ON_GYMNASIUM = {"env": "gymnasium:CartPole-v1", "steps": 2**15}
_STUDY = {"preset": "cartpole-ppo", "algorithm": "ppo", "env": "CartPole-v1", "seeds": 8}
_GPU_PPO = SHAPES["wide"] | {"observers": 4096, "steps": 2**26, "block": 2**22}

SUITES = {
    "startup": Suite(
        "Whole commands, with the caches empty (cold) or filled by the same command (warm).",
        {
            "floor": _command("-c", "import jax; jax.devices()"),
            "warm": _command(*_CARTPOLE, "seed={seed}"),
            "cold": Case("python", {"arguments": (*_CARTPOLE, "seed={seed}"), "cold": True}),
            "fit": _command("-c", "import jaxrl; jaxrl.fit('cartpole')"),
            "own, Gymnasium": _command(*_OWN, "gymnasium", "{seed}"),
            "own, gymnax": _command(*_OWN, "gymnax", "{seed}"),
        },
        [
            _ratio("warm", "floor", most=2, figure="seconds"),
            _ratio("cold", "floor", most=3.5, figure="seconds"),
            *(
                _ratio(name, "floor", most=3, figure="seconds")
                for name in ("fit", "own, Gymnasium", "own, gymnax")
            ),
        ],
    ),
    "entries": Suite(
        "A user's script with empty caches, whose task has a dict observation of 5 or 500 entries.",
        {
            f"{kind}, {count}": Case(
                "python", {"arguments": (*_OWN, kind, "0", count), "cold": True}
            )
            for kind in ("gymnasium", "gymnax")
            for count in ("5", "500")
        },
        [
            _ratio(f"{kind}, 500", f"{kind}, 5", most=2, figure="seconds")
            for kind in ("gymnasium", "gymnax")
        ],
    ),
    "reinforce": Suite(
        "CartPole. A long episode lasts 500 steps, and a short one about 22.",
        _each(("jaxrl", "plain"), {"16": reinforce(16, 6e6), "1,024": reinforce(1024, 12e6)})
        | {"1,024, short": _ours(_SHORT)},
        [
            _ratio("16, jaxrl", "16, plain", least=2),
            _ratio("1,024, jaxrl", "1,024, plain", least=2),
            _ratio("1,024, short", "1,024, jaxrl"),
        ],
    ),
    "ppo": Suite(
        "Equal work, with our logging on and theirs off. A score is of 100 sampled episodes.",
        _each(("jaxrl", "rejax", "ajax"), SHAPES)
        | {"pixels, two devices": _ours(SHAPES["pixels"], devices=2)},
        [
            _ratio("pixels, two devices", "pixels, jaxrl"),
            *(Ratio(f"{name} / rejax", [_against(name, "rejax")], 1.5) for name in SHAPES),
            Ratio("all / rejax", [_against(name, "rejax") for name in SHAPES], 2),
            Ratio("all / the fastest", [_against(name, "rejax", "ajax") for name in SHAPES], 1.7),
        ],
    ),
    "robots": Suite(
        "PPO on MuJoCo Playground at equal work, with our logging on and Brax's off. A score is "
        "of 100 sampled episodes.",
        _each(("jaxrl", "brax"), ROBOTS),
        [Ratio(f"{name} / brax", [_against(name, "brax")], 1.2) for name in ROBOTS],
    ),
    "agents": Suite(
        "IPPO on JaxMARL's simple_spread at equal work, with our logging on. JaxMARL's package has "
        "no trainer, so the rival is plain JAX. A score is of 100 sampled episodes.",
        _each(("jaxrl", "plain"), {"ippo": TEAM}),
        [_ratio("ippo, jaxrl", "ippo, plain", least=1.5)],
    ),
    "off-policy": Suite(
        "One gradient step for each step, with our logging on and theirs off.",
        _each(("jaxrl", "rejax", "sbx"), OFF_POLICY),
        [
            Ratio(f"{name} / the fastest", [_against(name, "rejax", "sbx")], least)
            for name, least in {"sac-64": 2, "sac-256": 1, "dqn": 3}.items()
        ],
    ),
    "gymnasium": Suite(
        "The small PPO shape, and SAC at width 64, on Gymnasium's own environments.",
        _each(("jaxrl", "sb3"), {"ppo": SHAPES["small"] | _ON_GYMNASIUM})
        | _each(("jaxrl", "sbx"), {"sac": OFF_POLICY["sac-64"] | {"env": "gymnasium:Pendulum-v1"}}),
        [_ratio("ppo, jaxrl", "ppo, sb3", least=4), _ratio("sac, jaxrl", "sac, sbx", least=2)],
    ),
    "buffer": Suite(
        "DQN with a buffer of a million steps (small) and of ten million (large).",
        {
            f"{name}, {seeds}": _ours(OFF_POLICY["dqn"], buffer=size, seeds=seeds, steps=steps)
            for seeds, steps in ((1, 30_000), (8, 5000))
            for name, size in (("small", 10**6), ("large", 10**7))
        },
        [_ratio(f"large, {seeds}", f"small, {seeds}", least=0.9) for seeds in (1, 8)],
    ),
    "logging": Suite(
        "REINFORCE at 16 observers for 200M steps. The default is the console, TensorBoard and "
        "the monitor, and everything adds offline W&B.",
        {
            "silent": _ours(reinforce(16, 2e8), keys=_SILENT),
            "default": _ours(reinforce(16, 2e8)),
            "everything": _ours(reinforce(16, 2e8), keys=_EVERYTHING),
        },
        [_ratio(name, "silent", least=0.97) for name in ("default", "everything")],
    ),
    "callbacks": Suite(
        "Callbacks that do nothing, at 1,024 observers and about 22 steps an episode.",
        {"none": _ours(_SHORT, steps=2e6)}
        | {name: _ours(_SHORT, steps=2e6, callback=name) for name in _CALLBACKS},
        [_ratio(name, "none") for name in _CALLBACKS],
    ),
    "scaling": Suite(
        "Ten times the observers, and ten times the steps.",
        {
            "100": _ours(reinforce(100, 1e7)),
            "1,000": _ours(reinforce(1000, 1e7)),
            "brief": _ours(_SHORT, steps=2e6),
            "long": _ours(_SHORT, steps=2e7),
        },
        [
            _ratio("1,000", "100", least=0.9),
            _ratio("long", "brief", least=0.9),
            Ratio("memory, long / brief", [("long", "brief")], most=1.1, figure="peak_mib"),
        ],
    ),
    "studies": Suite(
        "Whole `cartpole` commands with warm caches, and a report over 256 seeds.",
        {
            "1": _command(*_CARTPOLE),
            "32": _command(*_CARTPOLE, "--seeds", "0-31"),
            "report": _command(
                *("-m", "jaxrl", "report", "{scratch}/many"),
                before=(*_CARTPOLE, "--seeds", "0-{many}", "--run-dir", "{scratch}/many"),
            ),
        },
        [_ratio("32", "1", most=3, figure="seconds")],
    ),
    "cores": Suite(
        "Eight seeds of `cartpole-ppo`, on one core and on two, in gymnax and in Gymnasium.",
        {
            f"{name}, {cores}": _ours(_STUDY | job, cores=cores)
            for name, job in (
                ("gymnax", {"steps": 400_000}),
                ("Gymnasium", _ON_GYMNASIUM | {"steps": 2**16}),
            )
            for cores in (1, 2)
        },
        [_ratio(f"{name}, 2", f"{name}, 1", least=1.7) for name in ("gymnax", "Gymnasium")],
    ),
    "gpu": Suite(
        "The sizes that fill a GPU, against plain JAX. REINFORCE's aim on an H100 is 100M steps/s.",
        _each(("jaxrl", "plain"), {"reinforce": reinforce(16_384, 5e8), "ppo": _GPU_PPO})
        | {"reinforce, 65,536": _ours(reinforce(65_536, 1e9))},
        [
            _ratio("reinforce, jaxrl", "reinforce, plain"),
            _ratio("ppo, jaxrl", "ppo, plain", least=2),
        ],
    ),
}
