"""Compile jaxrl's chunk for an H100 with XLA's GPU compiler, and count the launches in an update.

    pip install -e ".[cuda]" && python scripts/gpu_launches.py [--json] [--dump DIR] [NAME ...]

It needs no GPU. A launch is a fusion, a custom call or a copy outside a fusion, counted once for
each time that its loop turns, with episodes at their time limit. Launches are not speeds.
"""

import argparse
import json
import os
import re
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import workloads

WORK: dict[str, Any] = {
    "cartpole": "cartpole",
    "ppo-small": workloads.jaxrl_config(workloads.SHAPES["small"]),
    "breakout": "breakout",
    "sac": workloads.jaxrl_config(workloads.OFF_POLICY["sac-64"]),
    "dqn": workloads.jaxrl_config(workloads.OFF_POLICY["dqn"]),
}

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
"""

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = .*? ([a-z][\w-]*)\(")
_LAUNCHES = {"fusion", "custom-call", "copy", "sort"}


def compile_chunk(source: Any, overrides: dict[str, Any] | None = None) -> tuple[Any, Any, float]:
    """The chunk as compiled for an H100, its agent, and the CPU seconds that compiling took."""
    from jax.experimental import topologies

    from jaxrl.config.loading import load_config
    from jaxrl.core.team import make_agent
    from jaxrl.core.update import Recording
    from jaxrl.drivers.compiled import CompiledProgram
    from jaxrl.drivers.layout import Layout
    from jaxrl.support.components import UserObjects

    gpu = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    agent = make_agent(load_config(source, overrides), UserObjects())
    layout = Layout(gpu.devices, 1, agent.config.num_observers)
    lowered = CompiledProgram(agent, layout, Recording()).executables.traced["chunk"].lower()
    options = layout.compiler_options(agent.config.deterministic, agent.parameter_count)
    began = time.process_time()
    return lowered.compile(options), agent, time.process_time() - began


def count_launches(hlo: str, agent: Any) -> int:
    """A loop of unknown length turns once, except the one that plays whole episodes."""
    bodies = {
        "ENTRY" if match[1] else match[2]: match[3].splitlines()
        for match in re.finditer(r"(?ms)^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo)
    }

    def of_computation(name: str) -> int:
        return sum(map(of_instruction, bodies[name]))

    def of_instruction(line: str) -> int:
        operation = match[1] if (match := _INSTRUCTION.match(line)) else None
        called = [name for name in re.findall(r"%([\w.-]+)", line)[1:] if name in bodies]
        if operation in ("conditional", "call", "async-start"):
            return max(map(of_computation, called))
        if operation != "while":
            return int(operation in _LAUNCHES)
        if known := re.search(r'known_trip_count":\{"n":"(\d+)', line):
            return int(known[1]) * of_computation(re.findall(r"body=%([\w.-]+)", line)[0])
        turns = _episode_turns(agent) if 'until_all_end/while"' in line else 1
        return turns * sum(map(of_computation, called))

    return of_computation("ENTRY")


def _episode_turns(agent: Any) -> int:
    from jaxrl.core.tuning import ACCELERATOR
    from jaxrl.numerics.trees import even_block

    return -(-agent.ticks // even_block(agent.ticks, ACCELERATOR.ticks_between_checks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(WORK)}")
    parser.add_argument("--json", action="store_true", help="print an object from name to count")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write the optimised HLO here")
    options = parser.parse_args()
    if unknown := set(options.names) - WORK.keys():
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(WORK)}")
    if not any(each.name.startswith("jax-cuda") for each in metadata.distributions()):
        sys.exit('This needs XLA\'s GPU compiler: pip install -e ".[cuda]"')
    os.environ |= {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_PLATFORMS": "cpu"}

    counts = {}
    for name in options.names or WORK:
        compiled, agent, seconds = compile_chunk(WORK[name])
        counts[name] = count_launches(compiled.as_text(), agent)
        if options.dump:
            options.dump.mkdir(parents=True, exist_ok=True)
            (options.dump / f"{name}.hlo").write_text(compiled.as_text())
        if not options.json:
            print(f"{name:<10}{counts[name]:>6,} launches, compiled in {seconds:.1f} CPU seconds")
    if options.json:
        print(json.dumps(counts))


if __name__ == "__main__":
    main()
