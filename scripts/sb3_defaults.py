"""Print the score of a Stable-Baselines3 algorithm with its own defaults.

python scripts/sb3_defaults.py ALGORITHM GYMNASIUM_ID STEPS SEED

`score_defaults.py` runs this with the Python that has Stable-Baselines3.
"""

import sys

import gymnasium
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

if __name__ == "__main__":
    name, env_id, steps, seed = sys.argv[1:]
    torch.set_num_threads(1)
    algorithm = getattr(stable_baselines3, name.upper())
    model = algorithm("MlpPolicy", gymnasium.make(env_id), seed=int(seed)).learn(int(steps))
    print(evaluate_policy(model, make_vec_env(env_id, 20, seed=10**6 + int(seed)), 100)[0])
