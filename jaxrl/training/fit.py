"""Training one run, and saying how it ended."""

import math
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.analysis.run import Run
from jaxrl.config.loading import ConfigSource, config_name, load_config
from jaxrl.support.components import UserObjects
from jaxrl.support.messages import say, warn
from jaxrl.telemetry.sink import Sink
from jaxrl.training.plan import Function, Plan, make_plan
from jaxrl.training.watching import Stopwatch

if TYPE_CHECKING:
    from jaxrl.training.member import Member


def fit(
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    run_dir: str | PathLike[str] | None = None,
    resume: bool = False,
    env: Any = None,
    network: Any = None,
    algorithm: Any = None,
    optimizer: Any = None,
    sinks: Sequence[Sink] = (),
    on_episode: Function | Sequence[Function] | None = None,
    on_step: Function | Sequence[Function] | None = None,
) -> Run:
    """Train an agent and return its run.

    `config` is a preset's name, a file or a mapping, and `overrides` changes its keys, as in
    `{"algorithm.gamma": 0.98}`. What they leave out is chosen from the task. With `resume`, the
    run in `run_dir` goes on, or starts if there is none. `env` is an environment, its class or a
    function that makes it, `network` a Flax torso, `algorithm` a subclass of `jaxrl.Algorithm`,
    and `optimizer` a function from the learning rate to an Optax optimiser.

    On Ctrl-C the run is saved and `KeyboardInterrupt` is raised again.
    """
    objects = UserObjects(env, network, algorithm, optimizer)
    loaded = load_config(config, overrides, objects)
    plan = make_plan(
        loaded,
        config_name(config, loaded.env.id),
        run_dir,
        resume=resume,
        objects=objects,
        sinks=sinks,
        on_episode=on_episode,
        on_step=on_step,
    )
    return train_one(plan, quiet="console" not in loaded.logging.sinks)


def train_one(plan: Plan, quiet: bool = False) -> Run:
    """Train a lone run, say how it ended, and raise whatever stopped it."""
    stopwatch = Stopwatch()
    # Only now, so that bad input is answered without the seconds that importing JAX takes.
    from jaxrl.policy.transfer import inherit_encoding
    from jaxrl.training.session import Listener, train

    config = inherit_encoding(plan.config, plan.objects, plan.run_dir if plan.resume else None)
    result = train([replace(plan, config=config)], Listener(), stopwatch=stopwatch)
    if result.error is not None:
        raise result.error
    if not result.members:  # It had finished already.
        assert plan.run_dir is not None
        return Run(plan.run_dir, plan.objects, allow_imports=True, trained_with=config)
    (member,) = result.members
    if member.status != "finished":
        findings = _findings(member) if member.diverged else []
        say("\n".join([*findings, _unfinished(member), *_better_policy(member)]))
    elif quiet:
        for line in _policy_notices(member):
            warn(line)
    else:
        with suppress(BrokenPipeError):  # The run is done, whether or not anyone is reading.
            print(*result.closing_lines, *_result(member), sep="\n", flush=True)
    if member.error is not None:
        raise member.error
    result.signals.raise_if_received()
    return Run(member.folder.path, plan.objects, allow_imports=True, trained_with=member.config)


def _result(member: "Member") -> list[str]:
    from jaxrl.core.evaluate import cut_notice

    config, path = member.config, member.folder.path
    effort = f"{member.position.steps:,} steps and {member.time():.1f} s"
    score = "running reward" if config.stop_rule == "smoothed_worst" else "mean return"
    known = not math.isnan(member.score)
    score = f"{score} {member.score:.5g}" if known else f"too few episodes for a {score}"
    if member.solved_at_step is not None:
        verdict = f"Solved after {effort}: {score}."
    elif member.stop_requested:
        verdict = f"Stopped by a callback after {effort}: {score}."
    elif member.out_of_time:
        verdict = f"Stopped by max_seconds after {effort}: {score}. It can be resumed."
    elif config.stop_at_return is not None:
        verdict = (
            f"Not solved after {effort}: {score}, and the target is {config.stop_at_return:g}."
        )
    else:
        verdict = f"Finished after {effort}: {score}."
    lines = [*_findings(member), verdict]
    if config.evaluation.episodes and (final := member.evaluations.scores.get("final")) is not None:
        selection = member.evaluations.selection
        episodes = f"{config.evaluation.episodes:,} {selection} episodes"
        lines.append(f"Evaluation: mean return {final:.5g} over {episodes}.")
        if "win_rate" in (scores := member.evaluations.scores):
            lines.append(
                f"Against {config.evaluation.opponent}, from every seat: {scores['win_rate']:.1%} "
                f"wins, {scores['draw_rate']:.1%} draws and {scores['loss_rate']:.1%} losses."
            )
        if (mean := scores.get("baseline")) is not None:
            lines.append(f"Baseline: mean return {mean:.5g} on the same episodes.")
        for name, mean in member.evaluations.scores.get("scenarios", {}).items():
            lines.append(f"Scenario {name}: mean return {mean:.5g}.")
        if cut := member.evaluations.scores.get("cut"):
            lines.append(cut_notice(cut))
    lines += [*_policy_notices(member), f"Run: {path}"]
    if "tensorboard" in config.logging.sinks:
        lines.append(_how_to_view(path / "tensorboard"))
    return lines


def _policy_notices(member: "Member") -> list[str]:
    if (greedy := member.evaluations.scores.get("greedy")) is None:
        return _better_policy(member)
    return [
        f"Always taking the likeliest action scored only {greedy:.5g}, so the policy that is "
        "scored and handed over samples its actions. Set evaluation.greedy to choose yourself.",
        *_better_policy(member),
    ]


def _better_policy(member: "Member") -> list[str]:
    if not member.evaluations.last_is_clearly_worse:
        return []
    scores = member.evaluations.scores
    last = scores["scenarios"][scores["best_by"]] if "best_by" in scores else scores["final"]
    verdict = "got no score, unlike" if math.isnan(last) else f"scored {last:.5g}, clearly below"
    return [
        f"The last policy {verdict} the {scores['best']:.5g} of the best, "
        f"from step {scores['best_step']:,}. Use that one with --checkpoint best, or with "
        "run.policy_at('best')."
    ]


def _findings(member: "Member") -> list[str]:
    return [f"Finding: {finding}" for finding in member.watcher.findings(member.folder.manifest)]


def _how_to_view(events: Path) -> str:
    """Writing the events does not need TensorBoard itself, so it may well be missing."""
    installed = find_spec("tensorboard") or shutil.which("tensorboard")
    first = "" if installed else ", after `pip install tensorboard`"
    return f"View it{first}: tensorboard --logdir {shlex.quote(str(events))}"


def _unfinished(member: "Member") -> str:
    from jaxrl.runs.checkpoints import latest_step

    path = str(member.folder.path)
    where = f"at step {member.position.steps:,}. The run so far is in {path}"
    if member.error is not None:
        if (saved := latest_step(member.folder.path)) is None:
            return f"Failed {where}, with no checkpoint."
        return f"Failed {where}, with its last good checkpoint at step {saved:,}."
    return (
        f"Interrupted {where}.\nOpen it with jaxrl.load_run({path!r}), or go on by adding "
        f"--run-dir {shlex.quote(path)} --resume (in Python, run_dir={path!r}, resume=True)."
    )
