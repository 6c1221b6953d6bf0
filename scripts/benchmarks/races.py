"""The tasks of the time to a score, and each library's published settings for them."""

from typing import Any, NamedTuple


class Race(NamedTuple):
    target: float
    jaxrl: tuple[str, ...]
    """The arguments of `jaxrl train`: a preset if the task has one, and otherwise the defaults."""
    peers: dict[str, dict[str, Any]]


def _zoo(env: str, observers: int, normalize: bool, **ppo: Any) -> dict[str, dict[str, Any]]:
    """RL Zoo's PPO, which SBX takes too, for its million steps."""
    job = {"env": env, "observers": observers, "normalize": normalize, "steps": 10**6, "ppo": ppo}
    return {"sbx": job, "sb3": job}


def _minatar(game: str) -> dict[str, dict[str, Any]]:
    """PureJaxRL's PPO, whose rate falls to 0. rejax's own for Breakout levels off at 6."""
    ppo = {"env": f"{game}-MinAtar", "agent_kwargs": {"activation": "relu"}}
    ppo |= {"num_envs": 64, "num_steps": 128, "num_epochs": 4, "num_minibatches": 8}
    ppo |= {"learning_rate": 5e-3, "max_grad_norm": 0.5, "total_timesteps": 10**7}
    ppo |= {"gamma": 0.99, "gae_lambda": 0.95, "clip_eps": 0.2, "ent_coef": 0.01, "vf_coef": 0.5}
    return {"rejax_race": {"ppo": ppo}}


# Gymnasium's targets are its thresholds of "solved", and MinAtar's are gymnax's published scores.
RACES = {
    "LunarLander": Race(
        200,
        ("--config", "lunarlander"),
        _zoo(
            "LunarLander-v3",
            observers=16,
            normalize=False,
            n_steps=1024,
            batch_size=64,
            n_epochs=4,
            gamma=0.999,
            gae_lambda=0.98,
            ent_coef=0.01,
        ),
    ),
    "InvertedPendulum": Race(
        950,
        ("env.id=gymnasium:InvertedPendulum-v5",),
        _zoo(
            "InvertedPendulum-v5",
            observers=1,
            normalize=True,
            n_steps=32,
            batch_size=64,
            n_epochs=5,
            gamma=0.999,
            gae_lambda=0.9,
            learning_rate=0.000222425,
            ent_coef=1.37976e-07,
            clip_range=0.4,
            max_grad_norm=0.3,
            vf_coef=0.19816,
        ),
    ),
    "Breakout": Race(28, ("--config", "breakout"), _minatar("Breakout")),
    "SpaceInvaders": Race(131, ("--config", "space-invaders"), _minatar("SpaceInvaders")),
    "Asterix": Race(15, ("--config", "asterix"), _minatar("Asterix")),
}
