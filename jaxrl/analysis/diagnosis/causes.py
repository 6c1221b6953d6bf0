"""Checks for the cause of a poor score. Each is asked only about a run that scores poorly.

The levels come from the runs of `scripts/plant_faults.py`. A metric or a key that the algorithm
lacks is NaN, so a check that needs it stays silent.
"""

import math

from jaxrl.analysis.diagnosis.finding import Finding, change, together
from jaxrl.analysis.diagnosis.history import History
from jaxrl.analysis.diagnosis.weights import input_size, largest_bias

_ADAPTIVE = ("adam", "adamw", "rmsprop")
"""Their steps are about as long as the learning rate, whatever the gradient's size."""


def learning_starts_late(run: History) -> Finding | None:
    start, budget = run.setting("learning_starts"), run.config.total_steps
    if not start > budget / 2:
        return None
    return Finding(
        "learning_starts_late",
        min(int(start), run.steps),
        f"Actions are random, and nothing is learned, for {min(start, budget):,} of the run's "
        f"{budget:,} steps.",
        f"{run.change('learning_starts', budget // 20)}. Or raise total_steps.",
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
    advice = change("network.initial_std", std, unit)
    return Finding(code, 0, f"{evidence} {progress(run)}", f"{advice}.")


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
    return Finding("steps_too_large", step, f"{evidence} {progress(run)}", f"{slower(run)}.")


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
        advice = run.change("max_grad_norm", 0.5)
    elif is_adaptive and rate >= _usual_rate(run) / 3:
        return None  # Something else holds it still.
    else:
        advice = run.change(
            "learning_rate", max(_usual_rate(run), rate * (3 if is_adaptive else 30))
        )
    return Finding("steps_too_small", run.steps, f"{evidence} {progress(run)}", f"{advice}.")


def entropy_bonus_too_large(run: History) -> Finding | None:
    first, last = run.first("train/entropy"), run.median("train/entropy", 0.75)
    weight, temperature = run.setting("entropy_weight"), run.median("train/temperature", 0.75)
    evidence = f"train/entropy went from {first:.3g} to {last:.3g}, so the policy stays random."
    if (weight >= 0.1 and last > first - 0.1 * abs(first)) or (weight > 0.01 and last > first + 2):
        advice = run.change("entropy_weight", min(weight / 10, 0.01))
    elif temperature > 3 * (reward := _reward_size(run)) > 0 and last > 0.3:
        if run.config.normalize.rewards and temperature < 3:
            return None
        evidence += f" train/temperature is {temperature:.3g}, against rewards of {reward:.2g}."
        if run.setting("learn_temperature") and run.setting("target_entropy") > 0:
            advice = run.change("target_entropy", -1.0)
        elif (start := run.setting("temperature")) > reward:
            advice = run.change("temperature", min(start, reward) / 10)
        else:
            return None
    else:
        return None
    return Finding(
        "entropy_bonus_too_large", run.steps, f"{evidence} {progress(run)}", f"{advice}."
    )


def discount_too_short(run: History) -> Finding | None:
    gamma, length = run.setting("gamma"), run.all_returns.length
    if not (gamma <= 0.8 and length * (1 - gamma) > 3):
        return None
    return Finding(
        "discount_too_short",
        run.steps,
        f"The agent looks about {1 / (1 - gamma):.2g} steps ahead, in episodes of {length:.0f}. "
        f"{progress(run)}",
        f"{run.change('gamma', 0.98)}.",
    )


def target_too_slow(run: History) -> Finding | None:
    tau, period = run.setting("tau"), run.setting("target_period")
    pace, count = tau / (period if period > 0 else 1), run.gradient_steps
    if not (pace < 2e-4 and pace * count < 5):
        return None
    advice = run.change("target_period", 250) if period > 1000 else ""
    advice = advice or run.change("tau", min(0.005 * period, 1.0) if period > 0 else 0.01)
    return Finding(
        "target_too_slow",
        run.steps,
        f"In {count:,.0f} gradient steps the target network caught up {pace * count:.2g} times, "
        f"and each time carries a reward back by only one target. {progress(run)}",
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
        f"has seen is soon forgotten. {progress(run)}",
        f"{run.change('buffer_size', min(run.config.total_steps, 100_000))}.",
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
    changes = [run.change("gamma", 0.99)] if gamma > 0.999 else []
    if run.setting("tau") > 0.05 and not run.setting("target_period") > 1:
        changes.append(run.change("tau", 0.005))
    if not changes and run.config.network.layer_norm is not True and run.setting("tau") >= 0:
        changes = ["Set network.layer_norm to true"]
    return Finding(
        "values_out_of_range",
        run.onset("train/q_value", -limit, limit),
        f"train/q_value is {value:.3g}, and the rewards seen allow about ±{limit:.3g} at most.",
        f"{together(changes or [slower(run)])}.",
    )


def actions_saturated(run: History) -> Finding | None:
    if not ((share := run.median("train/action_saturation", 0.5)) > 0.9 and run.is_flat):
        return None
    return Finding(
        "actions_saturated",
        run.onset("train/action_saturation", high=0.9),
        f"{share:.0%} of actions are at a bound, where the policy has no gradient. {progress(run)}",
        f"{slower(run)}.",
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
    changes = [run.change("learning_rate", run.setting("learning_rate") / 3)]
    if weight >= 0:
        changes.insert(0, run.change("entropy_weight", max(3 * weight, 0.02)))
    if getattr(run.config.algorithm, "baseline", "") == "none":
        changes = ["Set algorithm.baseline to leave_one_out"]
    return Finding(
        "entropy_collapsed",
        run.onset("train/entropy", low=first / 20),
        f"train/entropy fell from {first:.3g} to {early:.2g}, so the policy tries nothing new. "
        f"{progress(run)}",
        f"{together(changes)}.",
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
        changes.append(change("env.time_limit", limit, max(5 * limit, 200)))
    if not config.normalize.observations:
        changes.append("Set normalize.observations to true")
    if getattr(config.algorithm, "noise_color", "") == "white":
        changes.append("Set algorithm.noise_color to red")
    if (weight := run.setting("entropy_weight")) < 0.05:
        changes.append(run.change("entropy_weight", max(3 * weight, 0.03)))
    if run.setting("epsilon_start") < 0.5:
        changes.append(run.change("epsilon_start", 1.0))
    changes.append(change("total_steps", config.total_steps, 4 * config.total_steps))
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
        f"train/{shown}, and the critic's loss has next to no weight. {progress(run)}",
        f"{run.change('value_weight', 0.5)}.",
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
        f"train/explained_variance is {explained:.2f}: no better than a constant. {progress(run)}",
        f"{together([f'Set normalize.{key} to true' for key in off])}.{try_memory(run)}",
    )


def try_memory(run: History) -> str:
    may_have_memory = run.config.network.kind == "mlp" and not run.setting("buffer_size") > 0
    return " If the task needs memory, set network.kind to gru." * may_have_memory


def progress(run: History) -> str:
    first, last = run.first_returns.mean, run.last_returns.mean
    return f"The mean return went from {first:.4g} to {last:.4g}."


def slower(run: History) -> str:
    rate = run.setting("learning_rate")
    return run.change("learning_rate", min(rate / 5, _usual_rate(run)))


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
