"""Measure jaxrl beside its peers and its targets: python scripts/benchmark.py [SUITE ...]

Run it on a quiet machine, and trust only ratios taken in one run. Tables go to stdout and, with
the raw measurements, into --out. The exit status is 1 if a measurement of jaxrl itself failed.
"""

import argparse
import os
import sys
import time
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import machine
from benchmarks.harness import Harness
from benchmarks.peers import PEERS, Environments

USUAL_SUITES = ("ppo", "reinforce", "startup", "gymnasium", "logging", "upkeep", "scaling")
SUITES = (*USUAL_SUITES, "large")


def parse_arguments() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; default: all but large")
    add("--repeats", type=int, default=3)
    add("--seconds", type=float, default=2, help="length of a steady window (default: 2)")
    add("--out", type=Path, default=Path("runs") / time.strftime("benchmark-%Y%m%d-%H%M%S"))
    add("--peers", default=",".join(PEERS), help="default: %(default)s; empty for none")
    add("--peers-dir", type=Path, default=cache / "jaxrl" / "peers", help="their environments")
    add("--install-seconds", type=float, default=900, help="time allowed to install each peer")
    add("--install-only", action="store_true", help="install the peers and stop")
    add("--smoke", action="store_true", help="tiny sizes, only to see that everything runs")
    options = parser.parse_intermixed_args()
    options.peers = [name for name in options.peers.split(",") if name]
    for chosen, known in ((options.suites, SUITES), (options.peers, PEERS)):
        if unknown := set(chosen) - set(known):
            parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    if options.repeats < 1 or not 0 < options.seconds < 3600:
        parser.error("--repeats must be positive, and --seconds between 0 and 3600")
    options.suites = list(dict.fromkeys(options.suites or USUAL_SUITES))
    for suite in options.suites:
        if (options.out / f"{suite}.json").exists():
            parser.error(f"{options.out} already holds the {suite} suite: choose another --out")
    return options


def main() -> int:
    options = parse_arguments()
    peers = Environments(options.peers_dir.resolve(), options.peers, options.install_seconds)
    if options.install_only:
        for name in options.peers:
            print(f"{name}: {peers.problem(name) or 'installed'}")
        return int(any(map(peers.problem, options.peers)))

    options.out.mkdir(parents=True, exist_ok=True)
    facts, failed = machine.facts(), False
    print(f"# Benchmark\n\n{machine.describe(facts)}\n", flush=True)
    for name in options.suites:
        suite, began = import_module(f"benchmarks.suites.{name}"), time.monotonic()
        with TemporaryDirectory(prefix="jaxrl-benchmark-") as scratch:
            harness = Harness(options, peers, Path(scratch), options.out / f"{name}.json", facts)
            for harness.repeat in range(options.repeats):
                suite.measure(harness)
        parts = [f"## {name}", suite.__doc__.strip(), *suite.report(harness), *harness.footnotes()]
        parts.append(f"The {name} suite took {time.monotonic() - began:.0f} s.")
        text = "\n\n".join(parts)
        print(f"{text}\n", flush=True)
        page = f"{text}\n\n{machine.describe(facts)}\n"
        (options.out / f"{name}.md").write_text(page, encoding="utf-8")
        failed |= harness.has_own_failure()
    print(f"Raw measurements: {options.out}", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
