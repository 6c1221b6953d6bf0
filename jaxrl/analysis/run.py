"""A run folder, opened for reading."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxrl.config.fields import Role
from jaxrl.config.loading import load_config
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, Convention, has_role
from jaxrl.config.secrets import is_withheld, texts_in
from jaxrl.runs.outputs import check_output
from jaxrl.runs.provenance import suite_changes
from jaxrl.runs.reader import StoredRun, read_manifest
from jaxrl.runs.trust import named_code
from jaxrl.support.components import (
    KEYS,
    UserObjects,
    import_extra,
    is_users,
)
from jaxrl.support.errors import InputError
from jaxrl.support.messages import warn

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from jaxrl.analysis.diagnosis import Finding
    from jaxrl.policy.evaluation import Evaluation
    from jaxrl.policy.policy import Policy, Trained

Which = Literal["last", "best"] | int


class Run:
    """Get one from `fit` or `load_run`. Its tables are read afresh each time they are used."""

    def __init__(
        self,
        path: Path,
        objects: UserObjects,
        allow_imports: bool,
        trained_with: Config | None = None,
    ) -> None:
        """`trained_with` still has the secrets that the folder lacks."""
        self._trained_with = trained_with
        self.path = path
        self._folder = path.absolute()  # Still right after the caller changes folder.
        self._objects = objects
        self._allow_imports = allow_imports
        self._generators: dict[int, Any] = {}
        """By seed. Policies share them, so that a new policy does not repeat earlier draws."""
        self._policy: tuple[int | None, Policy] | None = None

    @cached_property
    def config(self) -> Any:
        """Read keys as `config.env.id` or `config["env"]["id"]`; a `Logger`'s run has a dict."""
        run = self._read()
        return run.plain_config if run.is_from_logger else run.config

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `run.json`: status, steps, solved_at_step and so on."""
        return self._read().manifest

    @property
    def episodes(self) -> "DataFrame":
        return self._read().episodes()

    @property
    def metrics(self) -> "DataFrame":
        return self._read().metrics.frame()

    @property
    def system(self) -> "DataFrame":
        return self._read().system.frame()

    def plot(self, *metrics: str) -> "Figure":
        """Draw the named metrics, or else the return, the signs of health and the machine's use."""
        from jaxrl.analysis.plot import plot_run

        return plot_run(self._read(), metrics)

    def diagnose(self) -> list["Finding"]:
        """Why the run is not learning, or is slow. The list is empty for a healthy run."""
        from jaxrl.analysis.diagnosis import diagnose

        return diagnose(self._read())

    @property
    def policy(self) -> "Policy":
        """The last checkpoint's policy, which acts as it did when it was scored."""
        from jaxrl.runs.checkpoints import latest_step

        step = latest_step(self._folder)  # The run may have trained on since.
        if self._policy is None or step not in (None, self._policy[0]):
            self._policy = step, self.policy_at("last")
        return self._policy[1]

    @property
    def checkpoints(self) -> list[int]:
        """The steps of the checkpoints that were kept, oldest first."""
        from jaxrl.runs.checkpoints import kept_steps

        return kept_steps(self._folder)

    def policy_at(self, checkpoint: Which, overrides: Mapping[str, Any] | None = None) -> "Policy":
        """The policy of the "last" checkpoint, the "best", or that of a step."""
        import jax
        import numpy as np

        from jaxrl.policy.policy import Policy
        from jaxrl.policy.team_policy import TeamPolicy

        with jax.core.eval_context():  # The caller may be inside `jit`, and the policy outlasts it.
            trained = self._handed_over(checkpoint, overrides or {})
        seed = trained.agent.config.seed
        kind: Any = TeamPolicy if trained.agent.env.roster else Policy
        return kind(trained, self._generators.setdefault(seed, np.random.default_rng(seed)))

    def evaluate(
        self,
        episodes: int = 100,
        *,
        checkpoint: Which = "last",
        overrides: Mapping[str, Any] | None = None,
        policy: Callable[[Any], Any] | None = None,
    ) -> "Evaluation":
        """Play fresh episodes. `overrides` may change `seed`, `env.*`, and how it is evaluated.

        `policy`, a function from one raw observation to an action, plays in place of the run's.
        """
        from jaxrl.policy.evaluation import evaluate

        episodes = checked_episodes(episodes)
        if policy is not None and not callable(policy):
            raise InputError(f"policy must be a function of an observation, not {policy!r:.80}.")
        trained = self._trained(checkpoint, overrides or {}, plays=True)
        chosen = trained.selection if policy is None else policy
        return evaluate(trained, episodes, chosen)

    def export(
        self,
        path: str | PathLike[str],
        *,
        checkpoint: Which = "last",
        overrides: Mapping[str, Any] | None = None,
        agent: str | None = None,
    ) -> None:
        """Write the policy as an ONNX file. Of several, it is the one that `agent` has."""
        self._export(Path(path).expanduser(), checkpoint, overrides or {}, agent)

    def _export(
        self, file: Path, which: Which, overrides: Mapping[str, Any], agent: str | None
    ) -> tuple[list[str], list[str], bool]:
        """The names of the file's inputs and outputs, and whether it samples."""
        check_output(file)
        import_extra("onnx", "onnx")
        trained = self._handed_over(which, overrides).of_agent(agent)

        from jaxrl.policy.export import export_onnx

        identity = {"run": self._folder.name, "run_id": self.summary["id"]}
        return *export_onnx(trained, file, identity), trained.selection == "sampled"

    def _read(self) -> StoredRun:
        return StoredRun(self._folder)

    def _handed_over(self, which: Which, overrides: Mapping[str, Any]) -> "Trained":
        trained = self._trained(which, overrides)
        if (
            Convention.GREEDY_POLICY in trained.agent.config.encoding.conventions
            and trained.selection == "sampled"
            and "evaluation.greedy" not in flatten(overrides)
        ):
            warn(
                "This run was scored by sampling, but a policy of its release is greedy. To get "
                "the one that was scored, give the override evaluation.greedy=false."
            )
            return replace(trained, selection="greedy", score=None)
        return trained

    def _trained(
        self, which: Which, overrides: Mapping[str, Any], plays: bool = False
    ) -> "Trained":
        """Load a checkpoint's policy. Only one that `plays` in evaluation needs its opponent."""
        from jaxrl.runs import checkpoints

        if hasattr(which, "__index__") and not isinstance(which, bool):
            which = int(which)
        elif not isinstance(which, str) or which not in ("last", "best"):
            raise InputError(f"checkpoint must be 'last', 'best' or a step, not {which!r:.80}.")
        changed = flatten(overrides)
        replaced: Any = {name: None for name, key in KEYS.items() if key in changed}
        objects = self._objects._replace(**replaced)
        run = self._read()
        config = self._config_with(run.config, overrides, objects, plays)
        checkpoint = checkpoints.load(self._folder, which)

        from jaxrl.core.idle_keys import without_idle_keys
        from jaxrl.core.team import make_agent
        from jaxrl.policy.policy import Trained
        from jaxrl.runs.provenance import acting_code_of, code_changes

        agent = make_agent(config, objects)
        without_idle_keys(config, agent)
        edited = code_changes(run.manifest.get("code"), acting_code_of(agent))
        for part in (name.removeprefix("code.") for name in edited):
            if KEYS.get(part, f"env.{part}") not in changed:
                warn(f"The code of the run's {part} is not what it was trained with.")
        for name, (old, new) in suite_changes(run.manifest, config.env.id).items():
            warn(f"The run was trained with {name} {old}, and the task may differ in {new}.")
        return Trained.from_checkpoint(agent, checkpoint)

    def _config_with(
        self, stored: Config, overrides: Mapping[str, Any], objects: UserObjects, plays: bool
    ) -> Config:
        """The config to play with. Overrides and imports that are not allowed are refused."""
        changed = flatten(overrides)
        withheld = [key for key, x in flatten(stored.model_dump()).items() if is_withheld(x)]
        with_secrets = self._trained_with
        if with_secrets and any(map(is_withheld, texts_in(stored.env.model_dump()))):
            arguments = {key: with_secrets.env[key] for key in ("params", "wrappers")}
            stored = stored.model_copy(update={"env": stored.env.model_copy(update=arguments)})
        if with_secrets and any(key.startswith("algorithm.") for key in withheld):
            stored = stored.model_copy(update={"algorithm": with_secrets.algorithm})
        stored = load_config(stored, overrides, imports=False)
        for key in changed.keys() - withheld:
            # The user's own code may have moved, so its name may change.
            is_moved = key == "network.kind" or (
                key == "algorithm.name" and is_users(stored.algorithm.name)
            )
            if not (is_moved or has_role(key, Role.OVERRIDABLE)):
                raise InputError(
                    f"{key} cannot change after training; seed, evaluation.greedy, "
                    "evaluation.opponent and env.* can, but for env.image_*."
                )
        # Acting needs no optimiser, sink or callback.
        needed = {"env.id", "env.wrappers", "env.randomize_model", "network.kind", "algorithm.name"}
        needed |= {"evaluation.opponent"} if plays else set()
        needed -= changed.keys() | objects.by_key().keys()
        for key, name in named_code(stored).items():
            if key in needed and not self._allow_imports:
                raise InputError(
                    f"This run's {key} is {name!r}, and importing a module runs its code. If you "
                    "trust it, pass --allow-imports, or allow_imports=True to load_run."
                )
        return load_config(stored, {}, UserObjects(objects.env, None, objects.algorithm))

    def __repr__(self) -> str:
        run = self._read()
        return f"Run({str(self.path)!r}, {run.status}, {run.steps:,} steps)"

    def _repr_html_(self) -> str:
        from jaxrl.analysis.plot import summary_html

        return summary_html(self._read())


def checked_episodes(episodes: Any) -> int:
    if isinstance(episodes, bool) or not hasattr(episodes, "__index__") or episodes < 1:
        raise InputError(f"episodes must be a whole number, at least 1, not {episodes!r}.")
    return int(episodes)


def load_run(
    path: str | PathLike[str],
    *,
    env: Any = None,
    network: Any = None,
    algorithm: Any = None,
    optimizer: Any = None,
    allow_imports: bool = False,
) -> Run:
    """Open a run, finished or not.

    Using its policy needs the `env`, `network` and `algorithm` that were passed to `fit`, if any
    were, and `allow_imports` if its config names them as `my_module:Name`.
    """
    path = Path(path).expanduser()
    read_manifest(path)
    return Run(path, UserObjects(env, network, algorithm, optimizer), allow_imports)
