"""The host's side of one run: how far it is, what is due, and how it ends."""

import math
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxrl import trees
from jaxrl.config.secrets import redact
from jaxrl.config.writing import to_plain
from jaxrl.core.agent import Agent
from jaxrl.core.evaluation import Scores
from jaxrl.core.state import State, Status
from jaxrl.core.step import NO_STRAY
from jaxrl.drivers.chunk import Report
from jaxrl.errors import StopTraining, TrainingError
from jaxrl.policy.stored_state import to_arrays
from jaxrl.runs import checkpoints
from jaxrl.runs.checkpoints import Checkpoint, Saver
from jaxrl.runs.folder import RunFolder
from jaxrl.telemetry.logbook import EPISODES, Logbook
from jaxrl.training.decoding import Position, decode
from jaxrl.training.delivery import Delivery
from jaxrl.training.evaluations import Evaluations
from jaxrl.training.fit import Plan
from jaxrl.training.journal import Journal
from jaxrl.training.timing import Stopwatch
from jaxrl.training.watching import Watcher

NEVER = 2**64 - 1


class Member:
    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        checkpoint: Checkpoint | None,
        state: State | None,
        stopwatch: Stopwatch,
    ) -> None:
        """`state` is the checkpoint's, if there is one."""
        self.plan, self.config, self.folder = plan, plan.config, folder
        self._stored_state, self._stopwatch = state, stopwatch
        notes = checkpoint.notes if checkpoint else {}
        self._was_solved = notes.get("solved_with_target") == [self.config.stop_at_return]
        episodes = checkpoint.arrays["episodes"] if checkpoint else None
        if episodes is None:
            episodes = np.zeros(self.config.num_observers, np.int64)
        self.position = Position(notes.get("steps", 0), notes.get("updates", 0), episodes)
        self._earlier_seconds = notes.get("seconds", 0.0)
        self.evaluations = Evaluations(notes, self.config.evaluation)
        self._saved_at = self.position.steps
        self.score: float = notes.get("score", math.nan)
        self.solved_at_step: int | None = None
        self.stop_requested: bool = notes.get("stopped_with_budget") == self.config.total_steps
        self.error: BaseException | None = None
        self.diverged = self.concluded = self._interrupted = False
        logbook = Logbook(
            folder.path, notes.get("logs"), self.config.logging.info, notes.get("crcs")
        )
        self.journal = Journal(logbook, self.config, notes)
        self._pace_since = self.position.steps, logbook.lengths()[EPISODES]
        self._delivery: Delivery | None = None
        self._training_since = 0.0
        self.watcher = Watcher(folder.path, self.config, stopwatch)

    def time(self, moment: float | None = None) -> float:
        """Seconds of running, at a reading of the stopwatch or now."""
        return self._earlier_seconds + (self._stopwatch.now() if moment is None else moment)

    def starting_state(self, fresh: State, agent: Agent) -> State:
        state = fresh
        if self.plan.source is not None:
            state = self.plan.source.applied(agent, fresh, agent.hyperparameters(self.config))
            state = jax.device_get(trees.without_keys(state))
        if self._stored_state is not None:
            state, self._stored_state = self._stored_state, None
            if state.unfinished is None:
                state = state._replace(unfinished=fresh.unfinished)
            if self._was_solved:
                self.solved_at_step = self.position.steps
            else:
                running: Any = np.int32(Status.RUNNING)
                state = state._replace(progress=state.progress._replace(status=running))
            self.folder.update(**self._facts("running"))  # Drops how an earlier attempt ended.
        if self.plan.callbacks:
            lengths = np.asarray(state.unfinished.sums.length)
            self._delivery = Delivery(self.plan.callbacks, self.position.episodes, lengths)
        self._training_since = self._stopwatch.now()
        self.journal.skip_time(self._training_since)
        if self.plan.group is None:  # The runs of a study would all say the same.
            self.watcher.start()
        return state

    @property
    def is_over(self) -> bool:
        solved = self.solved_at_step is not None
        spent = self.position.steps >= self.config.total_steps
        return solved or spent or self.stop_requested or self.error is not None

    @property
    def pause_at(self) -> int:
        """The step count at which training must pause, to evaluate, save or end."""
        if self.is_over:
            return 0
        return min(self.config.total_steps, self._next_evaluation, self._next_save)

    @property
    def evaluation_due(self) -> bool:
        steps, latest = self.position.steps, self.evaluations.latest_step
        if self.error or not self.config.evaluation.episodes or steps == latest:
            return False
        return self.is_over or steps >= self._next_evaluation

    @property
    def save_due(self) -> bool:
        is_time = self.position.steps >= self._next_save
        return self.is_over or self.evaluations.best_is_unsaved or is_time

    @property
    def status(self) -> str:
        return "failed" if self.error else "finished" if self.concluded else "interrupted"

    @property
    def _next_evaluation(self) -> int:
        config = self.config.evaluation
        every = config.every_steps if config.episodes else None
        return _next_multiple(self.evaluations.latest_step, every)

    @property
    def _next_save(self) -> int:
        return _next_multiple(self._saved_at, self.config.checkpoint.every_steps)

    def absorb(self, report: Report, agent: Agent, began: float, ended: float) -> None:
        if report.updates:
            log = decode(report, self.position, agent)
            extras: dict[int, list[dict[str, float]]] = {}
            if self._delivery is not None and not self.is_over:
                called = self.time()
                try:
                    self._delivery.deliver(log, extras)
                except StopTraining:
                    self.stop_requested = True
                except KeyboardInterrupt:
                    self._interrupted, self._delivery = True, None
                except BaseException as error:
                    self.error = error
                self._stopwatch.callback_seconds += self.time() - called
            self.journal.add_chunk(log, extras, self.time(began), self.time(ended))
            self.position, self.score = log.after, float(log.score[-1])
        status = Status(int(report.status))
        if status == Status.SOLVED:
            self.solved_at_step = self.position.steps
        elif status != Status.RUNNING and not self.diverged:
            self.diverged = True
            update, cause = self.position.updates + 1, status.name.lower()
            met = f"a NaN or an infinity in the {cause}"
            for name, stray in report.strays.items() if status == Status.CATEGORY else ():
                if stray != NO_STRAY and (known := agent.env.spaces.fields[name].categories):
                    space = f"its Discrete space of {known[0]} to {known[-1]}"
                    met = f"the {name} {stray}, which is outside {space}"
            self.fail(TrainingError(f"Update {update:,} met {met}."))
        if self.is_over:
            self.journal.close_last_window(self.position, self.time(ended))
        if not self.evaluation_due:
            self.journal.flush()
        if not self.is_over:
            self.watcher.look(lambda: self.folder.manifest | self._facts("running"))

    def episode_bytes_to_come(self) -> float:
        """Until `total_steps`, at the pace since this was last asked."""
        now = self.position.steps, self.journal.logbook.lengths()[EPISODES]
        (steps, length), self._pace_since = self._pace_since, now
        return (now[1] - length) / max(now[0] - steps, 1) * (self.config.total_steps - now[0])

    def fail(self, error: BaseException) -> None:
        """Of several errors, the first is the cause."""
        self.error = self.error or error

    def take_interruption(self) -> bool:
        """Whether a callback has just raised `KeyboardInterrupt`, which counts as Ctrl-C."""
        interrupted, self._interrupted = self._interrupted, False
        return interrupted

    def add_evaluation(self, scores: Scores) -> None:
        metrics = self.evaluations.add(scores, self.position.steps)
        self.journal.add_evaluation(self.position, self.time(), metrics)
        self.journal.flush()

    def save(self, state: State, saver: Saver) -> None:
        """Queue a checkpoint of the state at `position`; a run that is over is then concluded."""
        if not self.evaluation_due:  # Otherwise its row waits for the scores, in the checkpoint.
            self.journal.flush()
        self.concluded = self.is_over and not self.evaluation_due
        if self.diverged or not self.position.updates:
            return
        solved = self.solved_at_step is not None
        notes = {
            **self.journal.notes(),
            **self.evaluations.notes(),
            "run_id": self.folder.manifest["id"],
            "config": to_plain(self.config),
            "steps": self.position.steps,
            "updates": self.position.updates,
            "seconds": self.time(),
            "score": self.score,
            "solved_with_target": [self.config.stop_at_return] if solved else [],
            "stopped_with_budget": self.config.total_steps if self.stop_requested else None,
        }
        checkpoint = Checkpoint(to_arrays(state) | {"episodes": self.position.episodes}, notes)
        path, keep, steps = self.folder.path, self.config.checkpoint.keep, self.position.steps
        facts = self._facts(self.status if self.concluded else "running")
        small, staged = checkpoints.without_buffer(checkpoint), None
        if self.evaluations.best_is_unsaved:
            saver.submit((path, "best"), 1, lambda: checkpoints.save_best(path, small))
        if state.learner._buffer is not None:
            # Training waits for this write, because a copy of the buffer would double the memory.
            saver.wait()
            staged = checkpoints.stage(path, checkpoint)

        def save_latest() -> None:
            self.journal.logbook.fsync()  # A checkpoint must never outlast the lines it counts.
            checkpoints.commit(staged or checkpoints.stage(path, small), steps, keep)
            self.folder.update(**facts, checkpoint_step=steps)

        saver.submit(path, keep, save_latest)
        self._saved_at, self.evaluations.best_is_unsaved = self.position.steps, False

    def close(self) -> None:
        """Complete the logs and `run.json`. A resume cuts off what this adds to the logs."""
        try:
            self.journal.close_last_window(self.position, self.time())
            self.journal.flush()
            self.folder.update(**self._facts(self.status))
        except TrainingError as error:
            self.fail(error)
            with suppress(TrainingError):
                self.folder.update(**self._facts(self.status))

    def _facts(self, status: str) -> dict[str, Any]:
        spent, training = (
            self._stopwatch.callback_seconds,
            self._stopwatch.now() - self._training_since,
        )
        callbacks = {"seconds": round(spent, 3), "share": round(spent / max(training, 1e-9), 3)}
        return {
            "status": status,
            "steps": self.position.steps,
            "updates": self.position.updates,
            "solved_at_step": self.solved_at_step,
            "seconds": round(self.time(), 3),
            "evaluation": self.evaluations.summary(status == "finished"),
            "error": self.error and redact(f"{type(self.error).__name__}: {self.error}"),
        } | ({"callbacks": callbacks} if self.plan.callbacks else {})


def _next_multiple(steps: int, every: int | None) -> int:
    return NEVER if every is None else (steps // every + 1) * every
