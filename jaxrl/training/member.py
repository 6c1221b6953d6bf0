"""The host's side of one run: how far it is, what is due, and how it ends."""

import math
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from jaxrl.config.loading import to_plain
from jaxrl.core.agent import Agent
from jaxrl.core.evaluate import Scores
from jaxrl.core.state import State, Status, from_words
from jaxrl.core.stored_state import policy_arrays, to_arrays
from jaxrl.core.update import ALL_VALID
from jaxrl.drivers.chunk import ChunkResult
from jaxrl.numerics import trees
from jaxrl.policy.evaluation import film
from jaxrl.policy.policy import Trained
from jaxrl.runs.checkpoints import Checkpoint, Notes
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.writer import RunWriter, Writers
from jaxrl.support.errors import StopTraining, TrainingError
from jaxrl.support.messages import warn
from jaxrl.support.redaction import scrubbed_error
from jaxrl.support.signals import Abandoned
from jaxrl.telemetry.logbook import EPISODES
from jaxrl.training.blow_ups import BlowUps
from jaxrl.training.callbacks import Delivery
from jaxrl.training.evaluations import Evaluations, Scored
from jaxrl.training.journal import ChunkLog, Extras, Journal, Position, decode
from jaxrl.training.resuming import Start
from jaxrl.training.watching import Stopwatch, Watcher

NEVER = 2**64 - 1
_GAME_EVALUATIONS = 20


class Member:
    """One of the runs that a program trains together. Making it opens its logs and sinks."""

    def __init__(
        self, start: Start, agent: Agent, folder: RunFolder, writers: Writers, stopwatch: Stopwatch
    ) -> None:
        self.plan, self.config, self.folder = start.plan, start.plan.config, folder
        self._agent, self._stopwatch = agent, stopwatch
        self._source, self._stored_state = start.source, start.state
        self.starts_afresh = start.state is None and start.source is None

        none_yet = {"episodes": np.zeros(self.config.num_observers, np.int64)}
        arrays, notes = start.checkpoint or (none_yet, Notes())
        self.position = Position(notes.steps, notes.updates, arrays["episodes"])
        self.score = notes.score
        self.solved_at_step: int | None = None
        self.stop_requested = notes.stopped_with_budget == self.config.total_steps
        self.error: BaseException | None = None
        self.diverged = self._interrupted = self.out_of_time = False
        self.seconds_allowed = self.config.max_seconds or math.inf
        self._can_evaluate = True
        self._was_solved = notes.solved_with_target == [self.config.stop_at_return]
        self._saved_at, self._peak = notes.steps, notes.peak
        self._dropped_episodes, self._stage = notes.dropped_episodes, notes.stage
        self._blow_ups = BlowUps(**notes.blow_ups)

        self.writer = RunWriter(
            writers,
            folder,
            to_plain(self.config),
            self.plan.sinks,
            lambda: self.position.steps,
            notes,
            agent.logged_info.columns,
            resumed=start.earlier is not None,
        )
        self.evaluations = Evaluations(notes, self.config.evaluation, agent.is_contest)
        self.watcher = Watcher(folder.location, self.config, stopwatch)
        self._journal = Journal(self.writer, self.config, notes, agent.logged_info.last)
        self._delivery: Delivery | None = None
        self._pace_since = self._episode_log_size()
        self._training_since = 0.0

    def time(self, moment: float | None = None) -> float:
        """Seconds of running, at a reading of the stopwatch or now."""
        return self.writer.time(moment)

    def starting_state(self, fresh: State) -> State:
        """Called once, as training begins."""
        state, agent = fresh, self._agent
        if self._source is not None:
            state = self._source.applied(agent, fresh, agent.hyperparameters(self.config))
            state = jax.device_get(trees.without_keys(state))
        if self._stored_state is not None:
            state, self._stored_state = self._stored_state, None
            if state.unfinished is None:
                state = state._replace(unfinished=fresh.unfinished)
            if state.storage is None:
                state = state.with_storage(fresh.storage)
            if self._was_solved:
                self.solved_at_step = self.position.steps
            else:
                state = _running(state)
            self.folder.update(**self._summary("running"))  # Drops how an earlier attempt ended.
        if self.plan.callbacks:
            lengths = np.asarray(state.unfinished.sums.length)
            self._delivery = Delivery(self.plan.callbacks, self.position.episodes, lengths)
        self._training_since = self._stopwatch.now()
        self._journal.skip_time(self._training_since)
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
        return solved or spent or self.stop_requested or self.out_of_time or self.error is not None

    @property
    def seconds_left(self) -> float:
        return self.seconds_allowed - (self._stopwatch.now() - self._training_since)

    def end_if_late(self) -> None:
        """Call it with no chunk in flight, whose episodes the callbacks would otherwise miss."""
        if self.seconds_left <= 0 and not self.is_over:
            self.out_of_time = True
            self._journal.close_last_window(self.position, self.time())

    @property
    def concluded(self) -> bool:
        """It is over, and has been evaluated and saved for the last time."""
        return self.writer.concluded

    @property
    def pause_at(self) -> int:
        """The step count at which training must pause, to evaluate, save or end."""
        if self.is_over:
            return 0
        return min(self.config.total_steps, self._next_evaluation, self._next_save)

    @property
    def evaluation_due(self) -> bool:
        steps, latest = self.position.steps, self.evaluations.latest_step
        if not (self._can_evaluate and self.config.evaluation.episodes) or steps == latest:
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
        if self._agent.is_contest and config.episodes and not every:
            if self.evaluations.latest_step is None:
                return 1  # Only this one shows what there was to gain.
            every = -(-self.config.total_steps // _GAME_EVALUATIONS)
        return _next_multiple(self.evaluations.latest_step or 0, every)

    @property
    def _next_save(self) -> int:
        return _next_multiple(self._saved_at, self.config.checkpoint.every_steps)

    def absorb(self, result: ChunkResult, began: float, ended: float) -> None:
        """Log a chunk that ran between these readings of the stopwatch."""
        if result.updates:
            log = decode(result, self.position, self._agent)
            extras = self._call_callbacks(log)
            self._journal.add_chunk(log, extras, self.time(began), self.time(ended))
            self.evaluations.note_training(log.episodes["return"])
            self.position = log.after
            self.score = self.score if self._agent.is_contest else float(log.score[-1])
            self._stage = int(log.curriculum["curriculum/stage"][-1]) if log.curriculum else 1
            if error := self._blow_ups.add(log):
                self.fail(error, can_evaluate=True)
        status = Status(int(result.status))
        if status == Status.SOLVED:
            self.solved_at_step = self.position.steps
        elif status != Status.RUNNING and not self.diverged:
            self.diverged = True
            self.fail(self._divergence(status, result), can_evaluate=True)
        if unwritten := self.writer.logbook.error:
            self.fail(unwritten)
        if self.is_over:
            self._journal.close_last_window(self.position, self.time(ended))
        if self.seconds_left > 0:  # Otherwise the last row waits for its scores.
            self._flush_rows()
        if not self.is_over:
            self.watcher.look(lambda: self.folder.manifest | self._summary("running"))

    def _call_callbacks(self, log: ChunkLog) -> Extras:
        extras: dict[int, list[dict[str, Any]]] = {}
        if self._delivery is not None and not self.is_over:
            called = self._stopwatch.now()
            try:
                self._delivery.deliver(log, extras)
            except StopTraining:
                self.stop_requested = True
            except KeyboardInterrupt:
                self._interrupted, self._delivery = True, None
            except BaseException as error:
                self.fail(error, can_evaluate=isinstance(error, Exception))
            self._stopwatch.callback_seconds += self._stopwatch.now() - called
        return extras

    def _divergence(self, status: Status, result: ChunkResult) -> TrainingError:
        if status == Status.DEVICES:
            return TrainingError(
                f"Update {self.position.updates + 1:,} left the devices with different learners. "
                "Each has only its own observers' steps, so use sum_over_devices for what is kept."
            )
        met = f"a NaN or an infinity in the {status.name.lower()}"
        if status == Status.INFO:
            names = " or ".join(map(repr, self._agent.requested_info))
            met = (
                f"a step whose info has no finite {names}. Return it on every step, or give "
                "request_info a default"
            )
        if status == Status.CATEGORY and result.invalid_categories is not None:
            fields = self._agent.env.spaces.fields.items()
            parts = [(name, field.categories) for name, field in fields if field.categories]
            for (name, known), value in zip(parts, result.invalid_categories, strict=True):
                if value != ALL_VALID:
                    space = f"its Discrete space of {known[0]} to {known[-1]}"
                    met = f"the {name} {value}, which is outside {space}"
        return TrainingError(f"Update {self.position.updates + 1:,} met {met}.")

    def episode_bytes_to_come(self) -> float:
        """Until `total_steps`, at the pace since this was last asked."""
        earlier_steps, earlier_size = self._pace_since
        self._pace_since = steps, size = self._episode_log_size()
        pace = (size - earlier_size) / max(steps - earlier_steps, 1)
        return pace * (self.config.total_steps - steps)

    def _episode_log_size(self) -> tuple[int, int]:
        return self.position.steps, self.writer.logbook.lengths()[EPISODES]

    def fail(self, error: BaseException, can_evaluate: bool = False) -> None:
        """Of several errors, the first is the cause. A failed run is scored if it still can be."""
        self.error = self.error or error
        self._can_evaluate &= can_evaluate

    def take_interruption(self) -> bool:
        """Whether a callback has just raised `KeyboardInterrupt`, which counts as Ctrl-C."""
        interrupted, self._interrupted = self._interrupted, False
        return interrupted

    def add_evaluation(self, scored: Scored, baseline: Scores | None) -> None:
        metrics = self.evaluations.add(scored, self.position.steps, self._agent, baseline)
        if self._agent.is_contest:
            self.score, target = metrics["eval/return_mean"], self.config.stop_at_return
            if target is not None and self.score >= target and not self.error:
                self.solved_at_step = self.position.steps
                self._journal.close_last_window(self.position, self.time())
        self._journal.add_evaluation(self.position, self.time(), metrics)
        self._journal.flush()

    def wants_peak(self, state: State) -> bool:
        peak = state.peak
        found = float(peak.score), int(peak.episodes), from_words(peak.policy.steps)
        is_scored = self.evaluations.latest_step == self.position.steps
        return (
            self.is_over
            and self._can_evaluate
            and is_scored
            and self.evaluations.wants_peak(*found)
        )

    def film(self, state: State) -> None:
        """Log a GIF of one episode, if the config asks for one."""
        if not self.config.evaluation.gif:
            return
        acting, steps = (
            state.for_acting(self._agent.hyperparameters(self.config)),
            self.position.steps,
        )
        trained = Trained(self._agent, acting, steps, self.evaluations.selection)
        rate = self._agent.env.frame_rate
        with self._stopwatch.during("evaluating"), suppress(Abandoned):
            try:
                frames = np.stack(list(film(trained)))
            except Exception as error:  # A picture is not worth the last checkpoint.
                warn(f"evaluation.gif: {error}")
            else:
                self.writer.logbook.add_image("eval/episode", steps, frames, rate)

    def save(self, state: State) -> None:
        """Queue a checkpoint of the state at `position`. A run that is over is then concluded."""
        writer = self.writer
        self._flush_rows()
        writer.concluded = self.is_over and not self.evaluation_due
        if not (self.position.updates or self.diverged):
            return
        if self.folder.location.is_lost:
            self.error = writer.leave_lost_folder()
            self._peak, writer.concluded = None, True
        elif unwritten := writer.logbook.error:
            self.fail(unwritten)
            writer.concluded = True
        storage = state.storage
        if self.diverged:  # It is saved as it was before that update.
            state = _running(state).with_storage_rewound()
        earlier_peak, peak = self._peak, state.peak
        if np.isfinite(peak.score):
            self._peak = {"step": from_words(peak.policy.steps), "return": float(peak.score)}
        notes = replace(self._notes(), lost_buffer=self._agent.has_storage and storage is None)
        checkpoint = Checkpoint(to_arrays(state) | {"episodes": self.position.episodes}, notes)

        # Until some policy has been evaluated, the best is the one at the peak of training.
        best, unscored = self.evaluations.unsaved_best, "best" not in self.evaluations.scores
        if best == "peak" or (unscored and self._peak != earlier_peak):
            writer.save_best(self._peak_checkpoint(state, notes))
        elif best == "last":
            writer.save_best(checkpoint)
        summary = self._summary(self.status if self.concluded else "running")
        writer.save(checkpoint, self.config.checkpoint.keep, summary)
        self._saved_at, self.evaluations.unsaved_best = self.position.steps, None

    def _peak_checkpoint(self, state: State, latest: Notes) -> Checkpoint:
        policy = state.peak.policy
        notes = replace(
            self.evaluations.peak_notes,
            run_id=latest.run_id,
            config=latest.config,
            steps=from_words(policy.steps),
            updates=int(policy.updates),
        )
        return Checkpoint(policy_arrays(policy), notes)

    def _flush_rows(self) -> None:
        if not self.evaluation_due:  # Otherwise the last row waits for its scores.
            self._journal.flush()

    def _notes(self) -> Notes:
        notes = Notes(
            config=to_plain(self.config),
            steps=self.position.steps,
            updates=self.position.updates,
            score=self.score,
            dropped_episodes=self._dropped_episodes,
            blow_ups=asdict(self._blow_ups),
            stage=self._stage,
            peak=self._peak,
            solved_with_target=[] if self.solved_at_step is None else [self.config.stop_at_return],
            stopped_with_budget=self.config.total_steps if self.stop_requested else None,
        )
        return self.writer.noted(self._journal.noted(self.evaluations.noted(notes)))

    def release(self) -> None:
        """Let the sinks of a concluded run close, while the other members train on."""
        if self.error and not self.position.updates:  # No checkpoint has recorded the error.
            self.close()
        self.writer.finish(self.status)

    def close(self) -> None:
        """Complete the logs and `run.json`. A resume cuts off what this adds to the logs."""
        try:
            self._journal.close_last_window(self.position, self.time())
            self._journal.flush()
            if unwritten := self.writer.logbook.error:
                raise unwritten
            self.folder.update(**self._summary(self.status))
        except TrainingError as error:
            self.fail(error)
            with suppress(TrainingError):
                self.folder.update(**self._summary(self.status))

    def _summary(self, status: str) -> dict[str, Any]:
        """The fields of `run.json` that change as the run trains."""
        is_latest = self.evaluations.latest_step == self.position.steps
        is_scored = is_latest and status in ("finished", "failed")
        spent = self._stopwatch.callback_seconds
        training = self._stopwatch.now() - self._training_since
        callbacks = {"seconds": round(spent, 3), "share": round(spent / max(training, 1e-9), 3)}
        more: dict[str, Any] = {"callbacks": callbacks} if self.plan.callbacks else {}
        if moves := int(self._agent.env.variation.moves.sum()):
            more["curriculum"] = {"stage": self._stage, "stages": 1 + moves}
        return {
            "status": status,
            "steps": self.position.steps,
            "updates": self.position.updates,
            "solved_at_step": self.solved_at_step,
            "out_of_time": self.out_of_time,
            "seconds": round(self.time(), 3),
            "time": self._stopwatch.totals(),
            "evaluation": self.evaluations.summary(is_scored),
            "peak": self._peak,
            "dropped_episodes": self._dropped_episodes,
            "blow_ups": self._blow_ups.total,
            "error": self.error and scrubbed_error(self.error),
        } | more


def _running(state: State) -> State:
    status: Any = np.int32(Status.RUNNING)
    return state._replace(progress=state.progress._replace(status=status))


def _next_multiple(steps: int, every: int | None) -> int:
    return NEVER if every is None else (steps // every + 1) * every
