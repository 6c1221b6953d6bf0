"""Installing each peer from PyPI into an environment of its own."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl" / "peers"
_SIMULATORS = ("box2d==2.3.10", "pygame-ce", "mujoco==3.17.0", "imageio")
_SB3 = ("torch==2.13.0", "stable-baselines3==2.9.2", *_SIMULATORS)


@dataclass(frozen=True)
class Peer:
    module: str
    requirements: tuple[str, ...]
    oldest_python: tuple[int, int] = (3, 11)
    uses_jax: bool = True


PEERS = {
    "rejax": Peer("rejax", ("rejax==0.1.3", "gymnax==0.0.9", "jax==0.10.2")),
    # The older gymnax, which rejax takes as it is, has other rules for SpaceInvaders.
    "rejax_race": Peer("rejax", ("rejax==0.1.3", "gymnax==1.1.0", "jax==0.10.2")),
    "ajax": Peer("ajax.agents.PPO.PPO", ("ajax-rl==0.4.0",), oldest_python=(3, 12)),
    "sb3": Peer("stable_baselines3", _SB3, uses_jax=False),
    "brax": Peer(
        "brax.training.agents.ppo.train",
        (
            "brax==0.14.2",
            "playground==0.2.0",
            "mujoco==3.17.0",
            "mujoco-mjx==3.17.0",
            "jax==0.10.2",
        ),
    ),
    "sbx": Peer("sbx", (*_SB3, "sbx-rl==0.28.0", "jax==0.10.2")),
}


class Environments:
    def __init__(self, folder: Path, chosen: Sequence[str]) -> None:
        self.chosen = chosen
        self._folder = folder
        self._problems: dict[str, str | None] = {}

    def python(self, name: str) -> Path:
        return self._folder / name / "bin" / "python"

    def problem(self, name: str) -> str | None:
        """Install the peer unless it is there, and say what prevented that."""
        if name not in self._problems:
            self._problems[name] = self._install(name)
        return self._problems[name]

    def _install(self, name: str) -> str | None:
        peer, python = PEERS[name], self.python(name)
        requirements = [*peer.requirements, *(_cuda_requirements() if peer.uses_jax else ())]
        receipt = self._folder / name / "installed.txt"
        if python.exists() and receipt.exists() and receipt.read_text().split() == requirements:
            return None
        commands: list[list[str | Path]] = [
            [python, "-m", "pip", "install", *requirements],
            [python, "-c", f"import {peer.module}"],
        ]
        if not python.exists():
            if (base := _find_python(peer.oldest_python)) is None:
                return "not installed: it needs Python {}.{} or later".format(*peer.oldest_python)
            commands.insert(0, [base, "-m", "venv", self._folder / name])
        print(f"Installing {name} into {self._folder / name}.", file=sys.stderr, flush=True)
        for command in commands:
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                return f"not installed: {last_line(done.stderr or done.stdout)}"
        receipt.write_text("\n".join(requirements))
        return None


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]


def _cuda_requirements() -> list[str]:
    """Peers get the kind of CUDA build that jaxrl has."""
    return [
        f"jax[cuda{version}]"
        for version in (13, 12)
        if any(metadata.distributions(name=f"jax-cuda{version}-plugin"))
    ][:1]


def _find_python(oldest: tuple[int, int]) -> str | None:
    on_path = (shutil.which(f"python3.{minor}") for minor in (12, 13))
    from_pyenv = sorted((Path.home() / ".pyenv" / "versions").glob("3.1[23]*/bin/python"))
    check = f"import sys; sys.exit(sys.version_info < {oldest})"
    for python in filter(None, (sys.executable, *on_path, *from_pyenv)):
        if subprocess.run([python, "-c", check], capture_output=True).returncode == 0:
            return str(python)
    return None
