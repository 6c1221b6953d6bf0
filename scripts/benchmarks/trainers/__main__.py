"""python -m benchmarks.trainers TRAINER JOB: do a job, and print its figures on the last line."""

import json
import sys
from importlib import import_module

trainer = {"sbx": "sb3"}.get(sys.argv[1], sys.argv[1])  # They have one interface.
job = json.loads(sys.argv[2]) | {"trainer": sys.argv[1]}
module = import_module(f"benchmarks.trainers.{trainer}")
print(json.dumps(module.race(job) if "target" in job else module.train(job)))
