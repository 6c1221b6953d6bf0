"""`evaluation.baseline`: a user's rule, which plays the episodes of each evaluation too."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent
from jaxrl.core.evaluate import Scores
from jaxrl.policy.rules import RuleScorer
from jaxrl.support.components import import_object
from jaxrl.support.errors import InputError, describe_error
from jaxrl.support.messages import warn
from jaxrl.support.signals import Abandoned, Signals

_KEY = "evaluation.baseline"


class Baselines:
    """Those of the runs that train together."""

    def __init__(self, agent: Agent, signals: Signals) -> None:
        self._agent, self._signals = agent, signals
        self._scorers: dict[str, RuleScorer] = {}

    def check(self, config: Config) -> None:
        """Play one episode, so that a faulty rule is found before training and not after it."""
        if (name := config.evaluation.baseline) is None or name in self._scorers:
            return
        rule, agent = import_object(name, _KEY), self._agent
        rule = self._interruptible(rule) if callable(rule) else rule
        self._scorers[name] = scorer = RuleScorer(agent, rule, _KEY, agent.logged_info)
        try:
            scorer(agent.hyperparameters(config), 0, 1)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{_KEY}: {name} failed with {describe_error(error)}.") from error

    def score(self, config: Config, update: int) -> Scores | None:
        if (name := config.evaluation.baseline) is None:
            return None
        hyperparameters = self._agent.hyperparameters(config)
        try:
            return self._scorers[name](hyperparameters, update, config.evaluation.episodes)
        except Exception as error:  # It is not worth the run, nor the policy's own score.
            if not self._signals.received:
                warn(f"{_KEY}: {name} has no score this time: {describe_error(error)}")
        except Abandoned:
            pass
        return None

    def _interruptible(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(rule)
        def act(*arguments: Any, **named: Any) -> Any:
            if self._signals.received:
                raise InterruptedError
            return rule(*arguments, **named)

        return act
