"""Run folders with chosen contents, written by the real writers."""

import json

from jaxrl.runs.folder import RunFolder
from jaxrl.telemetry.logbook import Logbook


def make_run(path, seed=0, settings=None, returns=None, metrics=(), system=(), **manifest):
    """`returns` maps a step to the mean return of a window of 100 episodes."""
    config = {"seed": seed, "env": {"id": "CartPole-v1"}, "algorithm": {"name": "reinforce"}}
    for key, value in (settings or {}).items():
        *blocks, name = key.split(".")
        block = config
        for part in blocks:
            block = block.setdefault(part, {})
        block[name] = value
    rows = [
        {"step": step, "time": step / 100, "episode/count": 100, "episode/return_mean": value}
        for step, value in (returns or {}).items()
    ]
    folder = RunFolder.create(path, "made")
    folder.write_config(json.dumps(config))
    logbook = Logbook(path)
    logbook.add_metrics([*rows, *metrics])
    logbook.add_system(system)
    folder.update(**{"status": "finished"} | manifest)
    folder.close()
    return path


def evaluated(final, best=None):
    return {"evaluation": {"final": final, "best": final if best is None else best}}
