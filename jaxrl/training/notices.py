"""What a run says before it trains: how it reads its environment, and what looks amiss."""

from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent
from jaxrl.envs.encoding import describe_carried, describe_encoding, describe_inputs, guesses

_FEWEST_UPDATES = 10


def reading_line(agent: Agent) -> str:
    convolves = agent.config.network.kind == "cnn"
    line = describe_encoding(agent.env.spaces, convolves, agent.config.normalize.observations)
    line += describe_inputs(agent.task.groups, "network.critic_inputs" in agent.used)
    return line + describe_carried(agent.env) * (not agent.plays_whole_episodes)


def reading_warnings(agent: Agent) -> list[str]:
    config = agent.config
    # A stored encoding was chosen earlier, and the parameters depend on it.
    is_new = config.encoding.is_new and not config.encoding.scales
    doubts = guesses(agent.env.spaces, config.env, config.network.kind == "cnn") if is_new else ()
    return [*agent.env.warnings, *doubts]


def budget_warning(agent: Agent, config: Config) -> str | None:
    each = agent.ticks * config.num_observers
    updates = -(-config.total_steps // each)
    if updates >= _FEWEST_UPDATES:
        return None
    count, keys = f"only {updates} update{'s' * (updates > 1)} of {each:,} steps", "num_observers"
    if agent.plays_whole_episodes:
        count += f" if episodes last their limit of {agent.ticks:,}"
    else:
        keys += " or algorithm.rollout_steps"
    return (
        f"total_steps={config.total_steps} makes {count}, which is too few to learn much. "
        f"Raise it, or lower {keys}."
    )
