"""The host's side of one run: how far it is, what is due, and how it ends."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from jaxrl.algorithms.parts.replay import rewound
from jaxrl.config.loading import to_plain
from jaxrl.core.agent import Agent
from jaxrl.core.state import State, Status, from_words
from jaxrl.core.step import NO_STRAY
from jaxrl.drivers.chunk import Report
from jaxrl.numerics import trees
from jaxrl.policy.stored_state import policy_arrays, to_arrays
from jaxrl.runs import checkpoints
from jaxrl.runs.checkpoints import Checkpoint, Notes, Saver
from jaxrl.runs.folder import RunFolder
from jaxrl.support.errors import StopTraining, TrainingError
from jaxrl.support.redaction import scrubbed_error
from jaxrl.telemetry.logbook import EPISODES, Logbook
from jaxrl.training.callbacks import Delivery
from jaxrl.training.decoding import Position, decode
from jaxrl.training.evaluations import Evaluations, Scored
from jaxrl.training.journal import Journal
from jaxrl.training.plan import Plan
from jaxrl.training.watching import Stopwatch, Watcher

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
        self.starts_afresh = state is None and plan.source is None
        notes = checkpoint.notes if checkpoint else Notes()
        self._was_solved = notes.solved_with_target == [self.config.stop_at_return]
        episodes = checkpoint.arrays["episodes"] if checkpoint else None
        if episodes is None:
            episodes = np.zeros(self.config.num_observers, np.int64)
        self.position = Position(notes.steps, notes.updates, episodes)
        self._earlier_seconds = notes.seconds
        self.evaluations = Evaluations(notes, self.config.evaluation)
        self._saved_at = self.position.steps
        self.score: float = notes.score
        self.solved_at_step: int | None = None
        self.stop_requested: bool = notes.stopped_with_budget == self.config.total_steps
        self.error: BaseException | None = None
        self.diverged = self.concluded = self._interrupted = False
        self.can_evaluate = True
        self._spoilt_ticks = 0
        self._dropped_episodes: int = notes.dropped_episodes
        self._peak: dict[str, Any] | None = notes.peak
        logbook = self._open_logs(notes)
        self.journal = Journal(logbook, self.config, notes)
        self._pace_since = self.position.steps, logbook.lengths()[EPISODES]
        self._delivery: Delivery | None = None
        self._training_since = 0.0
        self.watcher = Watcher(folder.location, self.config, stopwatch)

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
            if state.learner._buffer is None:
                state = state.with_buffer(fresh.learner._buffer)
            if self._was_solved:
                self.solved_at_step = self.position.steps
            else:
                state = _running(state)
            self.folder.update(**self._facts("running"))  # Drops how an earlier attempt ended.
        if self.plan.callbacks:
            lengths = np.asarray(state.unfinished.sums.length)
            self._delivery = Delivery(self.plan.callbacks, self.position.episodes, lengths)
        self._training_since = self._stopwatch.now()
        self.journal.skip_time(self._training_since)
        if self.plan.group is None:  # The runs of a study would all say the same.
            self.watcher.start()
        return state

    def drop_episodes(self, observers: Bool[np.ndarray, " observer"]) -> None:
        self._dropped_episodes += int(observers.sum())
        if self._delivery is not None:
            self._delivery.restart(observers)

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
        if not (self.can_evaluate and self.config.evaluation.episodes) or steps == latest:
            return False
        return self.is_over or steps >= self._next_evaluation

    @property
    def save_due(self) -> bool:
        is_time = self.position.steps >= self._next_save
        return self.is_over or self.evaluations.unsaved_best is not None or is_time

    @property
    def status(self) -> str:
        return "failed" if self.error else "finished" if self.concluded else "interrupted"

    @property
    def _next_evaluation(self) -> int:
        config = self.config.evaluation
        every = config.every_steps if config.episodes else None
        return _next_multiple(self.evaluations.latest_step or 0, every)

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
                    self.fail(error, can_evaluate=isinstance(error, Exception))
                self._stopwatch.callback_seconds += self.time() - called
            self.journal.add_chunk(log, extras, self.time(began), self.time(ended))
            self.evaluations.note_training(log.episodes["return"])
            self.position, self.score = log.after, float(log.score[-1])
        status = Status(int(report.status))
        if status == Status.SOLVED:
            self.solved_at_step = self.position.steps
        elif status != Status.RUNNING and not self.diverged:
            self.diverged, self._spoilt_ticks = True, agent.ticks
            update, cause = self.position.updates + 1, status.name.lower()
            met = f"a NaN or an infinity in the {cause}"
            for name, stray in report.strays.items() if status == Status.CATEGORY else ():
                if stray != NO_STRAY and (known := agent.env.spaces.fields[name].categories):
                    space = f"its Discrete space of {known[0]} to {known[-1]}"
                    met = f"the {name} {stray}, which is outside {space}"
            self.fail(TrainingError(f"Update {update:,} met {met}."), can_evaluate=True)
        if unwritten := self.journal.logbook.error:
            self.fail(unwritten)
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

    def fail(self, error: BaseException, can_evaluate: bool = False) -> None:
        """Of several errors, the first is the cause. A failed run is scored if it still can be."""
        self.error = self.error or error
        self.can_evaluate &= can_evaluate

    def take_interruption(self) -> bool:
        """Whether a callback has just raised `KeyboardInterrupt`, which counts as Ctrl-C."""
        interrupted, self._interrupted = self._interrupted, False
        return interrupted

    def add_evaluation(self, scored: Scored, agent: Agent) -> None:
        metrics = self.evaluations.add(scored, self.position.steps, agent)
        self.journal.add_evaluation(self.position, self.time(), metrics)
        self.journal.flush()

    def wants_peak(self, state: State) -> bool:
        peak = state.peak
        found = float(peak.score), int(peak.episodes), from_words(peak.policy.steps)
        is_scored = self.evaluations.latest_step == self.position.steps
        return (
            self.is_over and self.can_evaluate and is_scored and self.evaluations.wants_peak(*found)
        )

    def save(self, state: State, saver: Saver, has_buffer: bool) -> None:
        """Queue a checkpoint of the state at `position`; a run that is over is then concluded."""
        if not self.evaluation_due:  # Otherwise its row waits for the scores, in the checkpoint.
            self.journal.flush()
        self.concluded = self.is_over and not self.evaluation_due
        if not (self.position.updates or self.diverged):
            return
        folder = self.folder
        if folder.location.is_lost:
            self._leave_lost_folder()
        elif unwritten := self.journal.logbook.error:
            self.fail(unwritten)
            self.concluded = True
        buffer = state.learner._buffer
        if self.diverged:  # It is saved as it was before that update.
            state = _running(state).with_buffer(buffer and rewound(buffer, self._spoilt_ticks))
        earlier, peak = self._peak, state.peak
        if np.isfinite(peak.score):
            self._peak = {"step": from_words(peak.policy.steps), "return": float(peak.score)}
        notes = replace(self._notes(), lost_buffer=has_buffer and buffer is None)
        checkpoint = Checkpoint(to_arrays(state) | {"episodes": self.position.episodes}, notes)
        keep, steps = self.config.checkpoint.keep, self.position.steps
        facts = self._facts(self.status if self.concluded else "running")
        small, staged = checkpoints.without_buffer(checkpoint), None
        best, unscored = self.evaluations.unsaved_best, "best" not in self.evaluations.scores
        if best == "peak" or (unscored and self._peak != earlier):
            own = replace(
                self.evaluations.peak_notes,
                run_id=notes.run_id,
                config=notes.config,
                steps=from_words(peak.policy.steps),
                updates=int(peak.policy.updates),
            )
            kept = Checkpoint(policy_arrays(peak.policy), own)
            saver.submit((folder, "best"), 1, lambda: checkpoints.save_best(folder.path, kept))
        elif best == "last":
            saver.submit((folder, "best"), 1, lambda: checkpoints.save_best(folder.path, small))
        if buffer is not None:
            # Training waits for this write, because a copy of the buffer would double the memory.
            saver.wait()
            staged = checkpoints.stage(folder.path, checkpoint)

        def save_latest() -> None:
            self.journal.logbook.fsync()  # A checkpoint must never outlast the lines it counts.
            draft = staged or checkpoints.stage(folder.path, small)
            checkpoints.commit(folder.path, draft, steps, keep)
            folder.update(**facts, checkpoint_step=steps)

        saver.submit(folder, keep, save_latest)
        self._saved_at, self.evaluations.unsaved_best = self.position.steps, None

    def _leave_lost_folder(self) -> None:
        gone = self.folder.location.origin
        self.folder.make_again()
        self.journal.logbook, self._peak = self._open_logs(Notes()), None
        self.concluded = True
        self.error = TrainingError(
            f"{gone} was deleted, or moved to another disk, while the run trained. Its last "
            f"checkpoint is in {self.folder.path}, without the logs."
        )

    def _notes(self) -> Notes:
        notes = Notes(
            run_id=self.folder.manifest["id"],
            config=to_plain(self.config),
            steps=self.position.steps,
            updates=self.position.updates,
            seconds=self.time(),
            score=self.score,
            dropped_episodes=self._dropped_episodes,
            peak=self._peak,
            solved_with_target=[] if self.solved_at_step is None else [self.config.stop_at_return],
            stopped_with_budget=self.config.total_steps if self.stop_requested else None,
        )
        return self.evaluations.noted(self.journal.noted(notes))

    def close(self) -> None:
        """Complete the logs and `run.json`. A resume cuts off what this adds to the logs."""
        try:
            self.journal.close_last_window(self.position, self.time())
            self.journal.flush()
            if unwritten := self.journal.logbook.error:
                raise unwritten
            self.folder.update(**self._facts(self.status))
        except TrainingError as error:
            self.fail(error)
            with suppress(TrainingError):
                self.folder.update(**self._facts(self.status))

    def _open_logs(self, notes: Notes) -> Logbook:
        info = self.config.logging.info
        logbook = Logbook(self.folder.location, notes.logs, info, notes.crcs)
        logbook.add_unwritten(notes.unwritten)
        logbook.holds_back = True  # So that training can stop in order, and be saved.
        return logbook

    def _is_scored(self, status: str) -> bool:
        is_latest = self.evaluations.latest_step == self.position.steps
        return status in ("finished", "failed") and is_latest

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
            "evaluation": self.evaluations.summary(self._is_scored(status)),
            "peak": self._peak,
            "dropped_episodes": self._dropped_episodes,
            "error": self.error and scrubbed_error(self.error),
        } | ({"callbacks": callbacks} if self.plan.callbacks else {})


def _running(state: State) -> State:
    status: Any = np.int32(Status.RUNNING)
    return state._replace(progress=state.progress._replace(status=status))


def _next_multiple(steps: int, every: int | None) -> int:
    return NEVER if every is None else (steps // every + 1) * every
