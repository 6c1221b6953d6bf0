"""The three compiled programs of a study: start, train a chunk, and evaluate."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxrl.engine import stopping
from jaxrl.engine.agent import Actor, Agent, Manner
from jaxrl.engine.chunk import Orders, Report, run_chunk
from jaxrl.engine.evaluation import Scores, no_scores, play_evaluation
from jaxrl.engine.layout import SHARED, Layout
from jaxrl.engine.rollout import Stage, Tick, Wanted
from jaxrl.engine.state import Progress, Settings, State, Status, Tally, Unfinished
from jaxrl.engine.update import Summary, learn
from jaxrl.streams import Purpose, Stream

_axes: Any = SHARED, 0, 1, 2
_NONE, _FIRST, _SECOND, _THIRD = _axes
STATE_AXES = State(_NONE, _NONE, _NONE, unfinished=_FIRST)
REPORT_AXES = Report(_NONE, _NONE, _NONE, _NONE, _NONE, _FIRST, _SECOND, _SECOND, _THIRD)


class Program:
    """Making one traces it, which finds faults in users' code; `compile` does the slow part."""

    def __init__(self, agent: Agent, layout: Layout, wanted: Wanted) -> None:
        self.agent = agent
        self.layout = layout
        self.wanted = wanted
        self._compiled: dict[str, Future[Any]] = {}
        self.traced = self._trace()

    def compile(self) -> list[Future[Any]]:
        """Compile in the background, where XLA needs no interpreter and Ctrl-C can be heard."""
        pool = ThreadPoolExecutor(len(self.traced), thread_name_prefix="jaxrl-compile")
        parameters = self.agent.network.parameter_count
        options = self.layout.compiler_options(self.agent.config.deterministic, parameters)
        for name, traced in self.traced.items():
            if name not in self._compiled:
                self._compiled[name] = pool.submit(_compile, self.layout.lower(traced), options)
        pool.shutdown(wait=False)
        return list(self._compiled.values())

    def run(self, name: str, *arguments: Any) -> Any:
        return self._compiled[name].result()(*arguments)

    def _trace(self) -> dict[str, Any]:
        layout = self.layout
        settings = self._example(self.agent.settings([self.agent.config] * layout.members))
        start = self._jit(self._start, (SHARED,), STATE_AXES).trace(settings)
        state = start.out_info
        orders = Orders(*self._example((self._zeros(np.int32), self._zeros(np.uint32, 2))))
        chunk = self._jit(
            self._chunk,
            (STATE_AXES, SHARED, SHARED),
            (STATE_AXES, REPORT_AXES),
            donate_argnums=0,
            out_shardings=(layout.shardings(STATE_AXES), layout.everywhere),
        )
        # The longest to compile goes first.
        traced = {"chunk": chunk.trace(state, settings, orders), "start": start}
        if self.agent.config.evaluation.episodes:
            takes = (STATE_AXES, SHARED, SHARED)
            evaluate = self._jit(self._evaluate, takes, SHARED, out_shardings=layout.everywhere)
            traced["evaluate"] = evaluate.trace(state, settings, self._example(self._zeros(bool)))
        return traced

    def _jit(self, function: Callable[..., Any], takes: Any, gives: Any, **options: Any) -> Any:
        options.setdefault("out_shardings", self.layout.shardings(gives))
        spread = self.layout.spread(function, takes, gives)
        return jax.jit(spread, in_shardings=self.layout.shardings(takes), **options)

    def _zeros(self, dtype: Any, *shape: int) -> np.ndarray:
        return np.zeros((self.layout.members, *shape), dtype)

    @staticmethod
    def _example(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)

    def _stage(self, settings: Settings) -> Stage:
        here = self.layout.observers_here
        indices = self.layout.whole.shard_index() * here + jnp.arange(here, dtype=jnp.int32)
        return Stage(self.agent, settings.env, indices, self.layout.tuning, self.wanted)

    def _start(self, settings: Settings) -> State:
        state = self._fresh_state(settings)
        if self.agent.plays_whole_episodes:
            return state
        observers = self._stage(settings).start(Stream(settings.seed, Purpose.FIRST_EPISODES))
        return state._replace(unfinished=state.unfinished._replace(observers=observers))

    def _fresh_state(self, settings: Settings) -> State:
        agent, config = self.agent, self.agent.config
        params = agent.network.init(Stream(settings.seed, Purpose.PARAMETERS).key())
        standing = stopping.initial_standing(
            config.stop_rule, config.num_observers, agent.plays_whole_episodes
        )
        return State(
            agent.algorithm(settings).init(params),
            agent.initial_normalizers(),
            Progress(jnp.zeros(2, jnp.uint32), jnp.int32(0), jnp.int32(Status.RUNNING), standing),
            Unfinished(None, Tally.initial(self.layout.observers_here)),
        )

    def _actor(self, state: State, settings: Settings, manner: Manner = "sampled") -> Actor:
        share_done = settings.share_done(state.progress)
        return self.agent.actor(
            state.learner.params, state.normalizers, settings, share_done, manner
        )

    def _learn(self, state: State, settings: Settings, rollout: Tick) -> tuple[State, Summary]:
        whole, tuning = self.layout.whole, self.layout.tuning
        return learn(
            self.agent, state, settings, rollout, whole=whole, tuning=tuning, wanted=self.wanted
        )

    def _chunk(self, state: State, settings: Settings, orders: Orders) -> tuple[State, Report]:
        def update(state: State) -> tuple[State, Summary]:
            stage, actor = self._stage(settings), self._actor(state, settings)
            stream = Stream(settings.seed, Purpose.TRAINING, state.progress.updates)
            if state.unfinished.observers is None:
                return self._learn(state, settings, stage.play_episodes(actor, stream))
            observers, rollout = stage.play_ticks(actor, state.unfinished.observers, stream)
            state = state._replace(unfinished=state.unfinished._replace(observers=observers))
            return self._learn(state, settings, rollout)

        return run_chunk(update, state, orders, self.layout.whole, self.layout.members)

    def _evaluate(self, state: State, settings: Settings, due: Bool[Array, ""]) -> Scores:
        episodes, info = self.agent.config.evaluation.episodes, self.agent.config.logging.info
        wanted = Wanted(info=info)
        stage = Stage(self.agent, settings.env, jnp.arange(episodes), self.layout.tuning, wanted)
        actor = self._actor(state, settings, self.agent.evaluation_manner)
        stream = Stream(settings.seed, Purpose.EVALUATION, state.progress.updates)
        return jax.lax.cond(
            due, lambda: play_evaluation(stage, actor, stream), lambda: no_scores(episodes, info)
        )


def _compile(lowered: Any, options: dict[str, Any]) -> Any:
    """XLA's options come and go between releases, and those for a CPU only tune speed."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        refused = [name for name in options if name in str(error) and name.startswith("xla_cpu")]
        if not refused:
            raise
        return _compile(lowered, {name: options[name] for name in options.keys() - refused})
