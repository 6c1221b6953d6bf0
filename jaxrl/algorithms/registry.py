"""The algorithm for each `algorithm.name`."""

from jaxrl.algorithms.base import Algorithm
from jaxrl.algorithms.ppo import PPO
from jaxrl.algorithms.pqn import PQN
from jaxrl.algorithms.reinforce import Reinforce

ALGORITHMS: dict[str, type[Algorithm]] = {"reinforce": Reinforce, "ppo": PPO, "pqn": PQN}
