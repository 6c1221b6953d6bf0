"""Why a run does not learn, or is slow, judged from its folder. Nothing here imports JAX."""

from itertools import islice
from pathlib import Path

import numpy as np

from jaxrl.analysis.diagnosis import causes, outcomes
from jaxrl.analysis.diagnosis.finding import Finding
from jaxrl.analysis.diagnosis.history import History
from jaxrl.analysis.diagnosis.speed import speed_findings
from jaxrl.runs.reader import StoredRun, read_manifest

# One fault sets off several checks: huge rewards freeze the policy and blind the critic. So only
# the first that finds anything is reported, and causes come before their symptoms.
_CHECKS = (
    causes.learning_starts_late,
    causes.rewards_out_of_scale,
    causes.observations_out_of_scale,
    causes.initial_std_out_of_scale,
    causes.steps_too_large,
    causes.steps_too_small,
    causes.entropy_bonus_too_large,
    causes.discount_too_short,
    causes.target_too_slow,
    causes.buffer_too_small,
    causes.critic_is_off,
    causes.values_out_of_range,
    causes.actions_saturated,
    outcomes.score_collapsed,
    causes.same_return,
    causes.entropy_collapsed,
    outcomes.evaluation_disagrees,
    outcomes.budget_too_short,
    causes.critic_explains_nothing,
    outcomes.no_progress,
)


def diagnose(folder: Path) -> list[Finding]:
    """The findings of one run, finished or not: at most one on learning, and one on speed.

    A run that `jaxrl.Logger` wrote has none, as its settings mean nothing to us.
    """
    summary = read_manifest(folder)
    if summary.get("kind") == "logger":
        return []
    return examine(History(folder, StoredRun(folder).config, summary))


def examine(history: History) -> list[Finding]:
    with np.errstate(all="ignore"):  # A ruined run's numbers may be anything.
        checks = _CHECKS if history.is_poor else (outcomes.evaluation_disagrees,)
        found = (check(history) for check in (outcomes.diverged, *checks))
        return [*islice(filter(None, found), 1), *speed_findings(history)]
