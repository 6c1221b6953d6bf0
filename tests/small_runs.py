"""A config that trains in a moment, and ways to compare the runs that come of it."""

import numpy as np
import onnxruntime

from jaxrl.cli.main import main
from jaxrl.runs.checkpoints import commit, load_latest, stage

SMALL = {
    "total_steps": 512,
    "num_observers": 4,
    "network": {"hidden": [8], "activation": "tanh", "layer_norm": None},
    "normalize": {"observations": False, "rewards": False},
    "logging": {"sinks": [], "every_steps": 1},
    "monitor": {"enabled": False},
    "evaluation": {"episodes": 0},
}
REINFORCE = SMALL | {"algorithm": {"name": "reinforce", "schedule": "constant"}}
PPO = SMALL | {
    "algorithm": {"name": "ppo", "rollout_steps": 16, "minibatches": 2, "learning_rate": 0.01}
    | {"schedule": "constant", "epochs": 4}
}


def arrays(run, prefix=""):
    found = load_latest(run.path, with_storage=True).arrays
    return {name: array for name, array in found.items() if name.startswith(prefix)}


def save_checkpoint(folder, checkpoint, keep=1):
    commit(folder, stage(folder, checkpoint), checkpoint.notes.steps, keep)


def assert_identical(first, second):
    assert (first.path / "episodes.csv").read_bytes() == (second.path / "episodes.csv").read_bytes()
    np.testing.assert_equal(arrays(first), arrays(second))


def assert_close(first, second, prefix="params"):
    ours, theirs = arrays(first, prefix), arrays(second, prefix)
    assert ours and ours.keys() == theirs.keys()
    for name, array in ours.items():
        np.testing.assert_allclose(array, theirs[name], rtol=2e-3, atol=2e-5, err_msg=name)


def exported(run, *arguments):
    """A function from the ONNX file's inputs to its outputs, by name."""
    file = str(run.path / "policy.onnx")
    assert main(["export", str(run.path), "--allow-imports", "-o", file, *arguments]) == 0
    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))
