"""Measure jaxrl beside its peers and its targets: python scripts/benchmark.py [SUITE ...]

Run it on a quiet machine, and trust only ratios taken in one run. Cases take turns, and repeat
until each ratio's 90% interval is on one side of its target, or the suite's time is up. The exit
status is 1 if a measurement of jaxrl itself failed.
"""

import argparse
import json
import platform
import sys
import time
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from benchmarks.harness import Harness
from benchmarks.peers import FOLDER, PEERS, Environments
from benchmarks.suites import SUITES

from jaxrl.support.resources import usable_cores


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; default: all but gpu")
    add("--repeats", type=int, default=3, help="the fewest (default: 3)")
    add("--minutes", type=float, default=20, help="for a suite's further repeats (default: 20)")
    add("--out", type=Path, default=Path("runs") / time.strftime("benchmark-%Y%m%d-%H%M%S.json"))
    add("--peers", default=",".join(PEERS), help="default: %(default)s; empty for none")
    add("--peers-dir", type=Path, default=FOLDER, help="their environments")
    add("--install-only", action="store_true", help="install the peers and stop")
    add("--smoke", action="store_true", help="tiny sizes, only to see that everything runs")
    options = parser.parse_intermixed_args()
    options.peers = [name for name in options.peers.split(",") if name]
    for chosen, known in ((options.suites, SUITES), (options.peers, PEERS)):
        if unknown := set(chosen) - set(known):
            parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    if options.repeats < 1:
        parser.error("--repeats must be positive")
    if options.out.exists():
        parser.error(f"{options.out} exists: choose another --out")
    return options


def main() -> int:
    options = parse_arguments()
    peers = Environments(options.peers_dir.resolve(), options.peers)
    if options.install_only:
        for name in options.peers:
            print(f"{name}: {peers.problem(name) or 'installed'}")
        return int(any(map(peers.problem, options.peers)))

    machine = {"system": platform.platform(), "cores": usable_cores()}
    machine |= {"load": round(psutil.getloadavg()[0], 1), "python": platform.python_version()}
    machine |= {name: metadata.version(name) for name in ("jax", "flax", "optax", "gymnax")}
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    results, failed = {"machine": machine, "smoke": options.smoke}, False
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name in options.suites or [name for name in SUITES if name != "gpu"]:
        with TemporaryDirectory(prefix="jaxrl-benchmark-") as scratch:
            harness = Harness(SUITES[name], peers, Path(scratch), options.smoke)
            for _ in harness.measure(options.repeats, 60 * options.minutes):
                results[name] = harness.results()  # So that a run that is cut off leaves figures.
                options.out.write_text(json.dumps(results, indent=1))
        print(f"\n## {name}\n\n{harness.page()}", flush=True)
        failed |= harness.has_own_failure()
    print(f"Every measurement: {options.out}", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
