"""Checks of how a run turned out, which need only its returns."""

import math
import re

import numpy as np

from jaxrl.analysis.diagnosis.causes import progress, slower, try_memory
from jaxrl.analysis.diagnosis.finding import Finding, change, together
from jaxrl.analysis.diagnosis.history import History

_FEW_GRADIENT_STEPS = 3000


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
        advice = f"{slower(run)}." + (
            "" if is_clipped else " Or set algorithm.max_grad_norm to 10."
        )
    return Finding("diverged", run.summary["steps"], match[0], advice)


def score_collapsed(run: History) -> Finding | None:
    if run.summary["status"] == "running":  # Healthy runs dip, and come back.
        return None
    parts = [(run.returns(end / 20 - 0.1, end / 20), end) for end in range(2, 19)]
    if not (parts := [(part, end) for part, end in parts if part.episodes >= 4]):
        return None
    peak, end = max(parts, key=lambda each: each[0].mean)
    first, now = run.first_returns, float(np.fmax(run.last_returns.mean, run.final_evaluation))
    gain = peak.mean - first.mean
    if not (gain > max(3 * first.std, peak.std) and now < peak.mean - 0.6 * gain):
        return None
    changes = [run.change("learning_rate", run.setting("learning_rate") / 3)]
    if run.config.algorithm.schedule == "constant":
        changes.append("Set algorithm.schedule to linear")
    keep = " The best checkpoint is from before the fall." * bool(run.summary.get("peak"))
    return Finding(
        "score_collapsed",
        run.steps * end // 20,
        f"The mean return rose from {first.mean:.4g} to {peak.mean:.4g}, and then fell to "
        f"{run.last_returns.mean:.4g}.",
        f"{together(changes)}.{keep}",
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
        evidence = f"The run took only {run.gradient_steps:,.0f} gradient steps. {progress(run)}"
    else:
        return None
    advice = change("total_steps", run.config.total_steps, 4 * run.config.total_steps)
    return Finding("budget_too_short", run.steps, evidence, f"{advice}.")


def no_progress(run: History) -> Finding | None:
    if not (run.is_finished and run.is_flat and run.all_returns.episodes >= 20):
        return None
    config = run.config
    changes = [f"Set normalize.{key} to true" for key, is_on in config.normalize if not is_on]
    changes.append(change("total_steps", config.total_steps, 4 * config.total_steps))
    return Finding(
        "no_progress",
        run.steps,
        f"{progress(run)} Episodes differ by {run.last_returns.std:.3g} anyway, and no metric "
        "points to a cause.",
        f"{together(changes)}.{try_memory(run)}",
    )
