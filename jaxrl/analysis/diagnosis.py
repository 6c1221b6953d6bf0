"""Why a run does not learn, or is slow, judged from its folder. Nothing here imports JAX.

Each check is a function from a run's history to a finding or None. Their levels come from the runs
of `scripts/plant_faults.py`. A metric or a key that the algorithm lacks is NaN, so a check that
needs it stays silent.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.analysis.history import GameHistory, History, input_size, largest_bias
from jaxrl.runs.reader import StoredRun
from jaxrl.support.components import split_id

_ADAPTIVE = ("adam", "adamw", "rmsprop")
"""Their steps are about as long as the learning rate, whatever the gradient's size."""
_FEW_GRADIENT_STEPS = 3000
_SECONDS_WORTH_SAVING = 10
_IDLE_PERCENT = 10


@dataclass(frozen=True)
class Finding:
    code: str
    """The kind of trouble, such as `steps_too_large`."""
    step: int
    """Where it first shows or, if it takes the whole run to tell, the run's last step."""
    evidence: str
    advice: str
    """Its first sentence is the change to try first."""

    def __str__(self) -> str:
        return f"{self.code} at step {self.step:,}: {self.evidence} {self.advice}"


def tally(by_run: Mapping[Path, Iterable[Finding]]) -> list[tuple[int, Path, Finding]]:
    """For each kind: how many runs have it, the first of those, and that run's finding."""
    by_code: dict[str, dict[Path, Finding]] = defaultdict(dict)
    for path, findings in by_run.items():
        for finding in findings:
            by_code[finding.code].setdefault(path, finding)
    return [(len(runs), *next(iter(runs.items()))) for runs in by_code.values()]


@np.errstate(all="ignore")  # A ruined run's numbers may be anything.
def diagnose(stored: StoredRun) -> list[Finding]:
    """The findings of a run, finished or not: at most one each on learning, baseline and speed.

    A run that `jaxrl.Logger` wrote has none, as its settings mean nothing to us.
    """
    if stored.is_from_logger:
        return []
    is_game = stored.config.evaluation.opponent not in (None, "self")
    run = GameHistory(stored) if is_game else History(stored)
    is_poor = run.is_poor or run.is_below_baseline
    by_returns: Any = _FOR_A_POOR_SCORE if is_poor else (evaluation_disagrees,)
    if run.has_rivals and not is_game:
        by_returns = ()
    if (
        "curriculum" in run.summary
    ):  # Only returns of one stage compare, and evaluation has another.
        causes = by_returns and by_returns[: by_returns.index(evaluation_disagrees)]
        by_returns = causes if run.summary["curriculum"]["stage"] == 1 else ()
    learning = diverged, blew_up, *by_returns, curriculum_unfinished
    speed = slow_callback, slow_environment, idle_gpu  # A slow callback also leaves the rest idle.
    kinds = learning, (below_baseline,), speed
    firsts = (next(filter(None, (check(run) for check in x)), None) for x in kinds)
    return [finding for finding in firsts if finding]


# Causes of a poor score.


def learning_starts_late(run: History) -> Finding | None:
    start, budget = run.setting("learning_starts"), run.config.total_steps
    if not start > budget / 2:
        return None
    return Finding(
        "learning_starts_late",
        min(int(start), run.steps),
        f"Actions are random, and nothing is learned, for {min(start, budget):,} of the run's "
        f"{budget:,} steps.",
        f"{_retune(run, 'learning_starts', budget // 20)}. Or raise total_steps.",
    )


def rewards_out_of_scale(run: History) -> Finding | None:
    each, seen = _reward_size(run), run.all_returns
    has_critic = run.first("train/value_loss") >= 0 or math.isfinite(run.first("train/q_value"))
    # A rare reward of an ordinary size has a tiny average too.
    small = 0.005 if _rewarded_share(run) < 0.25 else 0.5
    is_tiny = 0 < each < 0.005 and max(-seen.lowest, seen.highest) < small
    if run.config.normalize.rewards or not has_critic or not (each > 100 or is_tiny):
        return None
    return Finding(
        "rewards_out_of_scale",
        run.onset("episode/count", high=0),
        f"Rewards average about {each:.2g} a step, and a critic learns best from rewards near 1.",
        "Set normalize.rewards to true.",
    )


def observations_out_of_scale(run: History) -> Finding | None:
    if run.config.normalize.observations or not ((size := input_size(run)) > 50 or size < 0.005):
        return None
    return Finding(
        "observations_out_of_scale",
        run.steps,
        f"Judging by the first layer's gradients, the largest number in an observation is about "
        f"{size:.2g}. A network learns best from numbers near 1.",
        "Set normalize.observations to true.",
    )


def initial_std_out_of_scale(run: History) -> Finding | None:
    std, units = run.config.network.initial_std, run.config.encoding.action_units
    if not (std and units) or run.setting("buffer_size") > 0:  # SAC and TD3 do not use it.
        return None
    unit = sum(units) / len(units)
    if std > 5 * max(units):
        code, harm = "actions_saturated", f"{math.erfc(unit / std / 2**0.5):.0%} pass a bound"
    elif std < min(units) / 50:
        code, harm = "entropy_collapsed", "the policy tries nothing new"
    else:
        return None
    evidence = f"Actions start with a deviation of {std:g} in a range of {2 * unit:g}, so {harm}."
    advice = _change("network.initial_std", std, unit)
    return Finding(code, 0, f"{evidence} {_progress(run)}", f"{advice}.")


def steps_too_large(run: History) -> Finding | None:
    rate, kl = run.setting("learning_rate"), run.median("train/kl", 0, 0.5)
    is_adaptive, step = run.config.algorithm.optimizer in _ADAPTIVE, run.steps
    peak = run.series("train/kl")[1].max(initial=0)
    if kl > 0.2 or (peak > 5 and run.is_flat):
        step = run.onset("train/kl", high=0.2)
        evidence = f"train/kl reached {peak:.3g}, and is under 0.05 in a healthy run."
    elif (bias := largest_bias(run)) > 3 and rate >= (0.005 if run.is_flat else 0.025):
        evidence = f"The policy's biases grew from 0 to {bias:.3g}, where about 1 is usual."
    elif is_adaptive and rate >= (0.025 if run.is_flat else 0.05):
        evidence = f"Each step moves each weight by up to {rate:g}, and weights start near 0.1."
    else:
        return None
    return Finding("steps_too_large", step, f"{evidence} {_progress(run)}", f"{_slower(run)}.")


def steps_too_small(run: History) -> Finding | None:
    rate, bias, count = run.setting("learning_rate"), largest_bias(run), run.gradient_steps
    is_adaptive = run.config.algorithm.optimizer in _ADAPTIVE
    is_stuck = bias < 0.005 and count >= 100 and run.is_flat and run.all_returns.std > 0
    if is_stuck or (rate <= 1e-4 and bias < 0.05):
        evidence = f"The policy's biases moved by at most {bias:.2g}, where 0.1 to 1 is usual."
    elif is_adaptive and rate <= 1e-4 and (rate * count < 0.05 or (rate <= 1e-5 and run.is_flat)):
        evidence = f"{count:,.0f} steps of {rate:g} cannot move a weight past {rate * count:.2g}."
    else:
        return None
    if run.setting("max_grad_norm") < 1e-3:
        advice = _retune(run, "max_grad_norm", 0.5)
    elif is_adaptive and rate >= _usual_rate(run) / 3:
        return None  # Something else holds it still.
    else:
        advice = _retune(
            run, "learning_rate", max(_usual_rate(run), rate * (3 if is_adaptive else 30))
        )
    return Finding("steps_too_small", run.steps, f"{evidence} {_progress(run)}", f"{advice}.")


def entropy_bonus_too_large(run: History) -> Finding | None:
    first, last = run.first("train/entropy"), run.median("train/entropy", 0.75)
    weight, temperature = run.setting("entropy_weight"), run.median("train/temperature", 0.75)
    evidence = f"train/entropy went from {first:.3g} to {last:.3g}, so the policy stays random."
    if (weight >= 0.1 and last > first - 0.1 * abs(first)) or (weight > 0.01 and last > first + 2):
        advice = _retune(run, "entropy_weight", min(weight / 10, 0.01))
    elif temperature > 3 * (reward := _reward_size(run)) > 0 and last > 0.3:
        if run.config.normalize.rewards and temperature < 3:
            return None
        evidence += f" train/temperature is {temperature:.3g}, against rewards of {reward:.2g}."
        if run.setting("learn_temperature") and run.setting("target_entropy") > 0:
            advice = _retune(run, "target_entropy", -1.0)
        elif (start := run.setting("temperature")) > reward:
            advice = _retune(run, "temperature", min(start, reward) / 10)
        else:
            return None
    else:
        return None
    return Finding(
        "entropy_bonus_too_large", run.steps, f"{evidence} {_progress(run)}", f"{advice}."
    )


def discount_too_short(run: History) -> Finding | None:
    gamma, length = run.setting("gamma"), run.all_returns.length
    if not (gamma <= 0.8 and length * (1 - gamma) > 3):
        return None
    return Finding(
        "discount_too_short",
        run.steps,
        f"The agent looks about {1 / (1 - gamma):.2g} steps ahead, in episodes of {length:.0f}. "
        f"{_progress(run)}",
        f"{_retune(run, 'gamma', 0.98)}.",
    )


def target_too_slow(run: History) -> Finding | None:
    tau, period = run.setting("tau"), run.setting("target_period")
    pace, count = tau / (period if period > 0 else 1), run.gradient_steps
    if not (pace < 2e-4 and pace * count < 5):
        return None
    advice = _retune(run, "target_period", 250) if period > 1000 else ""
    advice = advice or _retune(run, "tau", min(0.005 * period, 1.0) if period > 0 else 0.01)
    return Finding(
        "target_too_slow",
        run.steps,
        f"In {count:,.0f} gradient steps the target network caught up {pace * count:.2g} times, "
        f"and each time carries a reward back by only one target. {_progress(run)}",
        f"{advice}.",
    )


def buffer_too_small(run: History) -> Finding | None:
    size, length = run.setting("buffer_size"), run.all_returns.length
    if not size < min(2000, 5 * length, run.steps / 10):
        return None
    return Finding(
        "buffer_too_small",
        int(size),
        f"The buffer holds {size:,} steps, and an episode lasts {length:.0f}, so what the agent "
        f"has seen is soon forgotten. {_progress(run)}",
        f"{_retune(run, 'buffer_size', min(run.config.total_steps, 100_000))}.",
    )


def values_out_of_range(run: History) -> Finding | None:
    gamma, seen, value = run.setting("gamma"), run.all_returns, run.median("train/q_value", 0.75)
    horizon = 1 / (1 - gamma) if gamma < 1 else seen.length
    # A time limit is bootstrapped, so a value may pass the return of a whole episode.
    limit = max(-seen.lowest, seen.highest) * max(horizon / seen.length, 1)
    if run.config.normalize.rewards:
        limit = 10 * horizon  # Scaled rewards are clipped at 10.
    if (bonus := run.median("train/temperature") * abs(run.median("train/entropy"))) > 0:
        limit += bonus * horizon
    if not abs(value) > 2 * limit > 0:
        return None
    changes = [_retune(run, "gamma", 0.99)] if gamma > 0.999 else []
    if run.setting("tau") > 0.05 and not run.setting("target_period") > 1:
        changes.append(_retune(run, "tau", 0.005))
    if not changes and run.config.network.layer_norm is not True and run.setting("tau") >= 0:
        changes = ["Set network.layer_norm to true"]
    return Finding(
        "values_out_of_range",
        run.onset("train/q_value", -limit, limit),
        f"train/q_value is {value:.3g}, and the rewards seen allow about ±{limit:.3g} at most.",
        f"{_together(changes or [_slower(run)])}.",
    )


def actions_saturated(run: History) -> Finding | None:
    if not ((share := run.median("train/action_saturation", 0.5)) > 0.9 and run.is_flat):
        return None
    return Finding(
        "actions_saturated",
        run.onset("train/action_saturation", high=0.9),
        f"{share:.0%} of actions are at a bound, where the policy has no gradient. "
        + _progress(run),
        f"{_slower(run)}.",
    )


def entropy_collapsed(run: History) -> Finding | None:
    first, early = run.first("train/entropy"), run.median("train/entropy", 0.1, 0.5)
    # The entropy of real numbers has no floor to compare with.
    is_discrete = (
        run.config.encoding.scaled_means is None
        and run.series("train/entropy")[1].min(initial=0) >= 0
    )
    if not (is_discrete and early < first / 20 and run.is_flat):
        return None
    weight = run.setting("entropy_weight")
    if not run.is_finished and run.config.algorithm.anneal.get("entropy_weight", 0) > weight:
        return None  # The bonus is growing, and may yet revive it.
    changes = [_retune(run, "learning_rate", run.setting("learning_rate") / 3)]
    if weight >= 0:
        changes.insert(0, _retune(run, "entropy_weight", max(3 * weight, 0.02)))
    if getattr(run.config.algorithm, "baseline", "") == "none":
        changes = ["Set algorithm.baseline to leave_one_out"]
    return Finding(
        "entropy_collapsed",
        run.onset("train/entropy", low=first / 20),
        f"train/entropy fell from {first:.3g} to {early:.2g}, so the policy tries nothing new. "
        f"{_progress(run)}",
        f"{_together(changes)}.",
    )


def same_return(run: History) -> Finding | None:
    seen, config = run.all_returns, run.config
    if seen.episodes < 20 or not run.has_spent(0.75):
        return None
    if seen.lowest == seen.highest:
        code, evidence = (
            "same_return" if seen.highest else "no_reward",
            f"All {seen.episodes:,.0f} episodes returned {seen.highest:g}, so no action has looked "
            "better than another.",
        )
    elif seen.lowest == 0 and run.is_flat and (share := _rewarded_share(run)) < 0.02:
        code, evidence = (
            "no_reward",
            f"Only about {share * seen.episodes:,.0f} of {seen.episodes:,.0f} episodes earned a "
            "reward, which was too few to learn from.",
        )
    else:
        return None
    changes = []
    if (limit := config.env.time_limit) and seen.length > 0.99 * limit:
        changes.append(_change("env.time_limit", limit, max(5 * limit, 200)))
    if not config.normalize.observations:
        changes.append("Set normalize.observations to true")
    if getattr(config.algorithm, "noise_color", "") == "white":
        changes.append("Set algorithm.noise_color to red")
    if (weight := run.setting("entropy_weight")) < 0.05:
        changes.append(_retune(run, "entropy_weight", max(3 * weight, 0.03)))
    if run.setting("epsilon_start") < 0.5:
        changes.append(_retune(run, "epsilon_start", 1.0))
    changes.append(_longer(run))
    return Finding(
        code,
        run.steps,
        evidence,
        f"{'. Or: '.join(changes)}. If random play cannot reach a reward, give rewards on the way.",
    )


def critic_is_off(run: History) -> Finding | None:
    if not (run.setting("value_weight") < 1e-3 and run.first("train/value_loss") >= 0):
        return None
    explained, loss = (run.median(f"train/{n}", 0.25) for n in ("explained_variance", "value_loss"))
    if explained > 0.3:
        return None
    shown = (
        f"explained_variance is {explained:.2f}" if explained <= 1 else f"value_loss is {loss:.3g}"
    )
    return Finding(
        "critic_explains_nothing",
        run.steps,
        f"train/{shown}, and the critic's loss has next to no weight. {_progress(run)}",
        f"{_retune(run, 'value_weight', 0.5)}.",
    )


def critic_explains_nothing(run: History) -> Finding | None:
    explained, normalize = run.median("train/explained_variance", 0.25), run.config.normalize
    if not (explained < 0.05 and run.is_flat and run.has_spent(0.5) and run.updates >= 20):
        return None
    off = [key for key in ("rewards", "observations") if not getattr(normalize, key)]
    if not off or not run.all_returns.std > 0:
        return None
    return Finding(
        "critic_explains_nothing",
        run.steps,
        f"train/explained_variance is {explained:.2f}: no better than a constant. {_progress(run)}",
        f"{_together([f'Set normalize.{key} to true' for key in off])}.{_try_memory(run)}",
    )


# How the run turned out, judged by its returns alone.


def diverged(run: History) -> Finding | None:
    error = str(run.summary.get("error"))
    if not (match := re.search(r"Update [\d,]+ met a NaN or an infinity in the (\w+)\.", error)):
        return None
    if match[1] in ("observation", "reward"):
        advice = (
            "Run jaxrl check-env, as the environment made it. If only long episodes do, lower "
            "env.time_limit."
        )
    else:
        is_clipped = run.setting("max_grad_norm") > 0
        advice = f"{_slower(run)}." + (
            "" if is_clipped else " Or set algorithm.max_grad_norm to 10."
        )
    return Finding("diverged", run.summary["steps"], match[0], advice)


def blew_up(run: History) -> Finding | None:
    count, episodes = run.summary.get("blow_ups", 0), run.all_returns.episodes
    if count < max(3, 0.01 * episodes):
        return None
    return Finding(
        "blew_up",
        run.onset("episode/blow_ups", high=0),
        f"The simulator ended {count:,} of {episodes:,.0f} episodes with a NaN, so the policy "
        "learns nothing of where those led.",
        "Give the simulator a shorter time step. Or weaken the actions, or narrow the ranges.",
    )


def curriculum_unfinished(run: History) -> Finding | None:
    match run.summary.get("curriculum"):
        case {"stage": int(stage), "stages": int(stages)} if stage < stages and run.is_finished:
            return Finding(
                "curriculum_unfinished",
                run.steps,
                f"Training ended in stage {stage} of {stages}, with a return of "
                f"{run.last('episode/return_mean'):.4g}, and evaluation plays the last stage.",
                f"{_longer(run)}. Or lower when_return.",
            )
    return None


def below_baseline(run: History) -> Finding | None:
    if not run.is_below_baseline:
        return None
    config, rule = run.config, run.config.evaluation.baseline
    advice = f"{_longer(run)}. Or search with jaxrl tune."
    is_on_policy = config.algorithm.name in ("ppo", "reinforce") and not config.encoding.policies
    if config.imitate.policy:
        slower = _retune(run, "learning_rate", run.setting("learning_rate") / 3)
        advice = f"{slower}. If the copy itself was below, raise imitate.steps."
    elif is_on_policy and not run.starts_trained:
        advice = f"Set imitate.policy to {rule}, to start from it. Or search with jaxrl tune."
    return Finding(
        "below_baseline",
        run.steps,
        f"The policy scores {run.final_evaluation:.4g}, and {rule} scores "
        f"{run.last('eval/baseline/return_mean'):.4g} on the same episodes.",
        advice,
    )


def score_collapsed(run: History) -> Finding | None:
    if run.summary["status"] == "running":  # Healthy runs dip, and come back.
        return None
    parts = [(run.returns(end / 20 - 0.1, end / 20), end) for end in range(2, 19)]
    if not (parts := [(part, end) for part, end in parts if part.episodes >= 4]):
        return None
    peak, end = max(parts, key=lambda each: each[0].mean)
    first, last = run.first_returns, float(np.fmax(run.last_returns.mean, run.final_evaluation))
    gain = peak.mean - first.mean
    if not (gain > max(3 * first.std, peak.std) and last < peak.mean - 0.6 * gain):
        return None
    changes = [_retune(run, "learning_rate", run.setting("learning_rate") / 3)]
    if run.config.algorithm.schedule == "constant":
        changes.append("Set algorithm.schedule to linear")
    keep = " The best checkpoint is from before the fall." * bool(run.summary.get("peak"))
    return Finding(
        "score_collapsed",
        run.steps * end // 20,
        f"The mean return rose from {first.mean:.4g} to {peak.mean:.4g}, and then fell to "
        f"{run.last_returns.mean:.4g}.",
        f"{_together(changes)}.{keep}",
    )


def evaluation_disagrees(run: History) -> Finding | None:
    last, evaluated = run.last_returns, run.final_evaluation
    trained = min(last.mean, run.last("episode/return_mean"))
    gap = max(abs(last.mean - run.first_returns.mean) / 2, 2 * last.std, abs(last.mean) / 4)
    is_told = last.episodes >= 10 and run.config.evaluation.episodes >= 5 and run.is_finished
    if not (is_told and run.config.evaluation.greedy and evaluated < trained - gap):
        return None
    return Finding(
        "evaluation_disagrees",
        run.steps,
        f"Training ended with a mean return of {last.mean:.4g}, but always taking the likeliest "
        f"action scores {evaluated:.4g}. The policy relies on chance.",
        "Set evaluation.greedy to false. If it must act greedily, lower its exploration, or give "
        "it what its observation lacks.",
    )


def budget_too_short(run: History) -> Finding | None:
    if not (run.is_finished and run.steps >= run.config.total_steps):
        return None
    middle, later, last = (run.returns(fifth / 5, (fifth + 1) / 5) for fifth in (2, 3, 4))
    gain, rise = last.mean - run.first_returns.mean, last.mean - middle.mean
    error = math.hypot(*(part.std / math.sqrt(part.episodes or 1) for part in (middle, last)))
    is_rising = rise > max(0.35 * gain, 3 * error) and last.mean - later.mean > 0.1 * gain > 0
    is_brief = run.gradient_steps < _FEW_GRADIENT_STEPS
    # As a learning rate falls to 0, the return often rises whatever the budget.
    if is_rising and (is_brief or run.config.algorithm.schedule == "constant"):
        evidence = (
            f"The mean return was still rising: {middle.mean:.4g}, {later.mean:.4g} and "
            f"{last.mean:.4g} in the last three fifths of the run."
        )
    elif run.is_flat and is_brief and run.steps < 100_000:
        evidence = f"The run took only {run.gradient_steps:,.0f} gradient steps. {_progress(run)}"
    else:
        return None
    advice = _longer(run)
    return Finding("budget_too_short", run.steps, evidence, f"{advice}.")


def no_progress(run: History) -> Finding | None:
    if not (run.is_finished and run.is_flat and run.all_returns.episodes >= 20):
        return None
    config = run.config
    changes = [f"Set normalize.{key} to true" for key, is_on in config.normalize if not is_on]
    changes.append(_longer(run))
    return Finding(
        "no_progress",
        run.steps,
        f"{_progress(run)} Episodes differ by {run.last_returns.std:.3g} anyway, and no metric "
        "points to a cause.",
        f"{_together(changes)}.{_try_memory(run)}",
    )


# One fault sets off several checks: huge rewards freeze the policy and blind the critic. So only
# the first that finds anything is reported, and causes come before their symptoms.
_FOR_A_POOR_SCORE = (
    learning_starts_late,
    rewards_out_of_scale,
    observations_out_of_scale,
    initial_std_out_of_scale,
    steps_too_large,
    steps_too_small,
    entropy_bonus_too_large,
    discount_too_short,
    target_too_slow,
    buffer_too_small,
    critic_is_off,
    values_out_of_range,
    actions_saturated,
    score_collapsed,
    same_return,
    entropy_collapsed,
    evaluation_disagrees,
    budget_too_short,
    critic_explains_nothing,
    no_progress,
)


# Where time is lost.


def slow_callback(run: History) -> Finding | None:
    match run.summary.get("callbacks"):
        case {"seconds": float(seconds), "share": float(share)}:
            if share < 0.7 or seconds < _SECONDS_WORTH_SAVING:
                return None
        case _:
            return None
    return Finding(
        "slow_callback",
        run.steps,
        f"Callbacks took {seconds:.0f} s, which is {share:.0%} of the time.",
        "Wrap each function in callbacks.on_step and callbacks.on_episode in jaxrl.batched, which "
        "calls it once for each update, with arrays. If it is batched already, make it do less.",
    )


def slow_environment(run: History) -> Finding | None:
    # The runs of a study share one process, so their steps add up. Their count may be unknown.
    runs = run.summary.get("trained_together", math.nan if run.summary.get("group") else 1)
    speed, observers = runs * run.median("speed/steps_per_second"), run.config.num_observers
    if not speed < 1000 or not (busy := _while_training(run, "host/process_cpu_percent")) < 15:
        return None
    is_on_cpu = run.summary.get("devices") == ["cpu"]
    if not is_on_cpu and not _gpu_percent(run) < _IDLE_PERCENT:
        return None  # It may have been waiting for the device.
    if (workers := run.config.env.workers) is None:
        advice = f"Set env.workers to {observers}" if observers > 1 else ""
    else:
        advice = _change("env.workers", workers, observers) if max(workers, 1) < observers else ""
    more = 4 * observers
    advice = advice or f"{_change('num_observers', observers, more)}, and set env.workers to {more}"
    return Finding(
        "slow_environment",
        run.steps,
        f"Training made {speed:.0f} steps a second, and used {busy:.0f}% of one core. It spent the "
        "rest of the time waiting for the environment.",
        f"{advice}. If the environment keeps every core busy, only a faster one will help.",
    )


def idle_gpu(run: History) -> Finding | None:
    is_short = not run.metrics["time"].max(initial=0) > 6 * _SECONDS_WORTH_SAVING
    if is_short or split_id(run.config.env.id)[0] in ("gymnasium", "pettingzoo"):  # It is usual.
        return None
    if not (busy := _gpu_percent(run)) < _IDLE_PERCENT:
        return None
    observers = run.config.num_observers
    return Finding(
        "idle_gpu",
        run.steps,
        f"The GPU was busy for {busy:.0f}% of the time.",
        f"{_change('num_observers', observers, 8 * observers)}. Or train several seeds at once.",
    )


def _gpu_percent(run: History) -> float:
    """Of the busiest GPU that trained. Only those have JAX's memory logged."""
    names = dict.fromkeys(name for row in run.system.rows[-10:] for name in row)
    gpus = [match[1] for name in names if (match := re.fullmatch("(.*gpu/.+)/jax_live_gib", name))]
    busy = [_while_training(run, f"{gpu}/utilization_percent") for gpu in gpus]
    return float(np.max(busy)) if busy else math.nan


def _while_training(run: History, name: str) -> float:
    """The median of a reading after compiling. NaN if that was too short a time to judge."""
    log = run.system
    rows = (log["step"] > 0) & (log["step"] < run.steps) & np.isfinite(log[name])
    if rows.sum() < 3 or np.ptp(log["time"][rows]) < _SECONDS_WORTH_SAVING:
        return math.nan
    return float(np.sort(log[name][rows])[rows.sum() // 2])


# Measures and wording that several checks share.


def _try_memory(run: History) -> str:
    may_have_memory = run.config.network.kind == "mlp" and not run.setting("buffer_size") > 0
    return " If the task needs memory, set network.kind to gru." * may_have_memory


def _progress(run: History) -> str:
    first, last = run.first_returns.mean, run.last_returns.mean
    return f"The mean return went from {first:.4g} to {last:.4g}."


def _longer(run: History) -> str:
    if run.summary.get("out_of_time") and (seconds := run.config.max_seconds):
        return _change("max_seconds", seconds, 4 * seconds)
    return _change("total_steps", run.config.total_steps, 4 * run.config.total_steps)


def _slower(run: History) -> str:
    rate = run.setting("learning_rate")
    return _retune(run, "learning_rate", min(rate / 5, _usual_rate(run)))


def _usual_rate(run: History) -> float:
    """REINFORCE takes few steps, and so long ones."""
    return 0.01 if run.config.algorithm.name == "reinforce" else 0.001


def _reward_size(run: History) -> float:
    seen = run.all_returns
    return math.hypot(seen.mean, seen.std) / seen.length


def _rewarded_share(run: History) -> float:
    """Of the episodes, if the rest return 0. It is exact if all rewards are equal, or else low."""
    seen = run.all_returns
    if not seen.std or 0 not in (seen.lowest, seen.highest):
        return 1
    return (seen.mean / math.hypot(seen.mean, seen.std)) ** 2


def _retune(run: History, key: str, new: float) -> str:
    """Advice on a key in the `algorithm` block."""
    return _change(f"algorithm.{key}", run.setting(key), new)


def _change(key: str, old: float, new: float) -> str:
    """Such as `Lower algorithm.gamma from 1 to 0.99`. Counts stay whole."""
    spelt = (
        f"{old} to {round(new)}" if isinstance(old, int) else f"{old:g} to {float(f'{new:.3g}'):g}"
    )
    return f"{'Raise' if new > old else 'Lower'} {key} from {spelt}"


def _together(changes: list[str]) -> str:
    first, *rest = changes
    return ", and ".join([first, *(each[0].lower() + each[1:] for each in rest)])
