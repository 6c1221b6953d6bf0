"""Training a study's runs batch after batch, with one display of their progress."""

import math
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.analysis.run import Run
from jaxrl.config.loading import to_plain
from jaxrl.config.schema import Config
from jaxrl.runs.folder import RunFolder, refuse_if_taken, refuse_links
from jaxrl.runs.reader import StoredRun, holds_run
from jaxrl.runs.sync import send_run
from jaxrl.studies.grid import MOST_RUNS, Point
from jaxrl.studies.study import Study
from jaxrl.support.components import UserObjects
from jaxrl.support.errors import InputError, Terminated
from jaxrl.support.messages import say, warn
from jaxrl.telemetry.sink import Sink
from jaxrl.telemetry.sinks.console import choose_display, clock
from jaxrl.telemetry.sinks.registry import prepare_sinks, sink_name, sync_command, with_sweeps_sink
from jaxrl.training.plan import Plan, make_plan, resolve_callbacks
from jaxrl.training.watching import Stopwatch

if TYPE_CHECKING:
    from jaxrl.core.agent import Agent
    from jaxrl.studies.batches import Batcher
    from jaxrl.support.signals import Signals
    from jaxrl.training.member import Member

MOST_LIVE_RUNS = 32
_REDRAW_SECONDS = 0.4

Results = list[tuple[Point, list[Run]]]


@dataclass(frozen=True)
class Extras:
    """What a config cannot hold."""

    objects: UserObjects = field(default_factory=UserObjects)
    sinks: Sequence[Callable[[], Sink]] = ()
    on_episode: Any = None
    on_step: Any = None
    profile: bool = False


class StudyTrainer:
    def __init__(self, study: Study, extras: Extras, config: Config, runs: int) -> None:
        """`config` is any one of the study's, and `runs` how many there will be in all."""
        if runs > MOST_RUNS:
            raise InputError(f"The study has {runs:,} runs, and at most {MOST_RUNS:,} are allowed.")
        if not isinstance(extras.sinks, Sequence) or not all(map(callable, extras.sinks)):
            raise InputError(
                "sinks: each run needs its own, so pass a list of classes or of functions that "
                "make them, as in sinks=[MySink]."
            )
        self._study, self._extras, self._runs = study, extras, runs
        self._quiet = "console" not in config.logging.sinks
        self.progress = StudyProgress(config, runs)
        self._stopwatch: Stopwatch | None = Stopwatch()
        self._said: set[str] = set()
        self.deadline, self.least_seconds = math.inf, 0.0
        """Runs stop at this reading of `time.monotonic`, once they have trained for that long."""
        self.trained_between: tuple[float, float] | None = None
        """The first and the last chunk of the latest call of `train`."""

    def check(self, points: Sequence[Point]) -> None:
        """Refuse points that cannot train, without training them."""
        for point in points:
            self._sinks(point.config)
        self._batcher.divide([self._inherit(point.config, None) for point in points], sinks=0)

    def train(self, points: Sequence[Point], seeds: Sequence[int]) -> Results:
        """Train every point with every seed, unless that is already done. Failures are kept."""
        self.trained_between = None
        sinks = self._is_live * max(len(self._sinks(point.config)) for point in points)
        for point in points:
            resolve_callbacks(point.config.callbacks, self._extras.on_episode, self._extras.on_step)
        wanted = [(point, config) for point in points for config in self._configs(point, seeds)]
        work = [(point, config) for point, config in wanted if self._needs_training(point, config)]
        batches = self._batcher.divide([config for _, config in work], sinks) if work else []
        for config in {id(point): config for point, config in work}.values():
            self._check_source(config)
        chosen = {id(point): config for point, config in reversed(wanted)}
        points = [self._with_defaults(point, chosen[id(point)]) for point in points]
        record = partial(self._study.record, points)
        if not (batches and self._study.resumed):  # Otherwise a refusal could still leave a mark.
            record()
        self._introduce()
        self.progress.skip(len(wanted) - len(work))
        try:
            for agent, indices in batches:
                self._train_batch(agent, [self._plan(*work[index]) for index in indices], record)
        except (KeyboardInterrupt, Terminated):
            path = str(self._study.path)
            say(
                f"Interrupted. The study so far is in {path}. Go on by adding --run-dir "
                f"{shlex.quote(path)} --resume (in Python, run_dir={path!r}, resume=True)."
            )
            raise
        return [(point, [self._run(point, seed) for seed in seeds]) for point in points]

    def agent(self, config: Config) -> "Agent":
        return self._batcher.agent(self._inherit(config, None))

    def traced_agent(self, config: Config) -> "Agent":
        """It knows which keys its algorithm reads."""
        return self._batcher.traced(self.agent(config))

    def close(self) -> None:
        self.progress.close()

    @cached_property
    def _batcher(self) -> "Batcher":
        # Only now, so that bad input is answered without the seconds that importing JAX takes.
        from jaxrl.studies.batches import Batcher

        return Batcher(self._extras.objects)

    def _configs(self, point: Point, seeds: Sequence[int]) -> Iterator[Config]:
        """A run that has begun keeps its encoding."""
        new = cache(lambda: self._inherit(point.config, None))
        for seed in seeds:
            path = self._study.run_dir(point, seed) if self._study.resumed else None
            has_begun = path is not None and holds_run(path)
            yield _seeded(self._inherit(point.config, path) if has_begun else new(), seed)

    def _with_defaults(self, point: Point, config: Config) -> Point:
        """As the study stores it. `config` is that of one of its runs."""
        from jaxrl.core.idle_keys import without_idle_keys

        config, _ = without_idle_keys(config, self._batcher.agent(config))
        kept = {"seed": point.config.seed, "encoding": point.config.encoding}
        return replace(point, config=config.model_copy(update=kept).leaving_out(()))

    def _inherit(self, config: Config, resumed: Path | None) -> Config:
        from jaxrl.policy.transfer import inherit_encoding

        return inherit_encoding(config, self._extras.objects, resumed)

    def _sinks(self, config: Config) -> list[Sink]:
        logging = config.logging.model_copy(update={"sinks": _beyond_console(config)})
        return prepare_sinks(with_sweeps_sink(logging), [make() for make in self._extras.sinks])

    @property
    def _is_live(self) -> bool:
        """Whether sinks follow the runs as they train. Each takes a thread and some open files."""
        return self._runs <= MOST_LIVE_RUNS

    def _send(self, members: Sequence["Member"], signals: "Signals") -> None:
        """Give sinks that were not live the runs that have trained, one run after another."""
        for member in members:
            if not (sinks := self._sinks(member.config)):
                continue
            stored = to_plain(member.config)["logging"]
            commands = [sync_command(self._study.path, sink_name(sink), stored) for sink in sinks]
            try:
                signals.raise_if_received()
                for loss in send_run(StoredRun(member.folder.path), sinks):
                    warn(loss)
            except InputError as error:
                warn(str(error))
            except (KeyboardInterrupt, Terminated):
                say(f"The sinks lack some runs. To send them: {'; '.join(commands)}")
                raise

    def _check_source(self, config: Config) -> None:
        if config.init_from is not None and not self._study.resumed:
            from jaxrl.policy.transfer import load_source

            load_source(config, self._batcher.agent(config))

    def _needs_training(self, point: Point, config: Config) -> bool:
        path = self._study.run_dir(point, config.seed)
        if path is None:
            return True
        refuse_links(
            self._study.path, {point.folder, f"{point.folder}/{path.name}".lstrip("/")} - {""}
        )
        if not (self._study.resumed and holds_run(path)):
            refuse_if_taken(path)
            return True
        from jaxrl.training.resuming import find_resume_point, resolved

        config, _ = resolved(config, self._batcher.agent(config))
        with closing(RunFolder.reopen(path)) as folder:
            earlier = find_resume_point(folder, config)
        if earlier.why_finished(config):
            return False
        for key, (old, new) in earlier.changes.items():
            self._say_once(f"{key} changes from {old} to {new}.")
        return True

    def _introduce(self) -> None:
        path, runs = self._study.path, f"{self._runs:,} run{'s' * (self._runs > 1)}"
        if not self._quiet:
            self._say_once(f"{'Resuming' if self._study.resumed else 'Starting'} {runs} in {path}.")
        if not (self._quiet or self._is_live):
            self._say_once(
                f"Above {MOST_LIVE_RUNS} runs, the sinks get each batch once it has trained."
            )

    def _plan(self, point: Point, config: Config) -> Plan:
        study, extras = self._study, self._extras
        return make_plan(
            config,
            study.run_name(point, config.seed),
            study.run_dir(point, config.seed),
            resume=study.resumed,
            objects=extras.objects,
            sinks=self._sinks(config) if self._is_live else (),
            config_sinks=False,
            on_episode=extras.on_episode,
            on_step=extras.on_step,
            group=study.group(point),
            profile=extras.profile,
        )

    def _train_batch(self, agent: "Agent", plans: list[Plan], record: Callable[[], None]) -> None:
        from jaxrl.training.session import Listener, train

        listener = Listener(
            announce=(lambda line: None) if self._quiet else self._say_once,
            warn=self._warn_once,
            before_opening=record,
            on_progress=self._hear_progress,
            on_end=self.progress.end_batch,
        )
        stopwatch, self._stopwatch = self._stopwatch, None
        result = train(plans, listener, agent=agent, stopwatch=stopwatch)
        if result.error and not any(member.error for member in result.members):
            warn(f"After a batch had finished: {result.error}")
        if not self._is_live:
            self._send(result.members, result.signals)
        result.signals.raise_if_received()

    def _hear_progress(self, members: Sequence["Member"]) -> None:
        moment = time.monotonic()
        first, _ = self.trained_between or (moment, moment)
        self.trained_between = first, moment
        for member in members if moment > max(self.deadline, first + self.least_seconds) else ():
            member.seconds_allowed = 0
        self.progress.show(members)

    def _run(self, point: Point, seed: int) -> Run:
        path = self._study.run_dir(point, seed)
        assert path is not None
        return Run(path, self._extras.objects, allow_imports=True, trained_with=point.config)

    def _warn_once(self, line: str) -> None:
        self._say_once(f"warning: {line}")

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            say(line)


def _seeded(config: Config, seed: int) -> Config:
    return config.model_copy(update={"seed": seed})


def _beyond_console(config: Config) -> tuple[str, ...]:
    return tuple(name for name in config.logging.sinks if name != "console")


class StudyProgress:
    """One display for a whole study, in place of a console for each run."""

    def __init__(self, config: Config, runs: int) -> None:
        self._display = choose_display() if "console" in config.logging.sinks else None
        redraws = self._display is not None and self._display.redraws
        self._interval = _REDRAW_SECONDS if redraws else config.logging.console.interval
        self._runs = runs
        self._over = self._failed = 0
        self._shown_at = -math.inf
        self._first: tuple[float, float] | None = None

    def skip(self, runs: int) -> None:
        """Count runs that had finished earlier."""
        self._over += runs

    def end_batch(self, members: Sequence["Member"]) -> None:
        self._over += sum(member.status != "interrupted" for member in members)
        self._failed += sum(member.status == "failed" for member in members)

    def show(self, members: Sequence["Member"], is_last: bool = False) -> None:
        """`members` are the batch in training."""
        moment = time.monotonic()
        if self._display is None or not (is_last or moment >= self._shown_at + self._interval):
            return
        going = [member for member in members if not member.is_over]
        over = self._over + len(members) - len(going)
        done = (over + sum(m.position.steps / m.config.total_steps for m in going)) / self._runs
        parts = [f"{over:,}/{self._runs:,} runs", f"{done:.0%}"]
        if failed := self._failed + sum(member.error is not None for member in members):
            parts.append(f"{failed:,} failed")
        if scores := [member.score for member in members if math.isfinite(member.score)]:
            parts.append(f"return {min(scores):.4g} to {max(scores):.4g}")
        began, done_then = self._first = self._first or (moment, done)
        if done_then < done < 1 and not is_last:
            parts.append(f"{clock((1 - done) * (moment - began) / (done - done_then))} left")
        self._display.show("  ".join(parts), done, is_last)
        self._shown_at = moment

    def close(self) -> None:
        if self._first is not None:
            self.show([], is_last=True)
