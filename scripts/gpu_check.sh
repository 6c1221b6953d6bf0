#!/usr/bin/env bash
# Run the tests marked `gpu`, then the benchmarks that matter on a GPU, within ten minutes.
#
#   pip install -e ".[cuda,test]" && scripts/gpu_check.sh [OUT_DIR]
#
# PYTHON chooses the interpreter. Exit status: 0 passed, 1 a stage failed or ran out of time,
# 2 no usable GPU. A missed speed target is shown in its table and does not fail the check.
set -uo pipefail

python=${PYTHON:-python3}
out=$(realpath -m "${1:-runs/gpu-check-$(date +%Y%m%d-%H%M%S)}")
[[ $python == */* ]] && python=$(realpath -s "$python")
cd "$(dirname "$0")/.." || exit 2

if ! "$python" -c 'import jaxrl, pytest' 2>/dev/null; then
    echo "$python lacks jaxrl or pytest. Run pip install -e \".[cuda,test]\", or set PYTHON." >&2
    exit 2
fi
if ! gpu=$("$python" -c 'import jax; print(jax.devices("cuda")[0].device_kind)' 2>/dev/null); then
    if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
        echo "This machine has a GPU, but JAX cannot use it. Run pip install -e \".[cuda]\"," \
            "and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES." >&2
    else
        echo "No NVIDIA GPU was found, so nothing was checked." \
            "scripts/benchmark.py also runs on a CPU." >&2
    fi
    exit 2
fi
echo "GPU: $gpu. Results: $out"
mkdir -p "$out" || exit 2

failed=()
# stage NAME MOST_SECONDS COMMAND...: no stage runs past the ten minutes either.
stage() {
    local name=$1 left=$((585 - SECONDS)) most=$2
    shift 2
    ((left < most)) && most=$left
    if ((most <= 0)); then
        failed+=("$name (no time left)")
        return
    fi
    timeout --kill-after=5 "$most" "$@" 2>&1 | tee "$out/$name.log" &
    wait $! || failed+=("$name (see $out/$name.log)")
}
# `timeout` gives its command a process group of its own, which Ctrl-C does not reach.
trap 'kill $(jobs -p) 2>/dev/null; exit 130' INT TERM

benchmark=("$python" scripts/benchmark.py --repeats 2 --out "$out")
stage tests 180 "$python" -m pytest -q -rs -m gpu
stage large 150 "${benchmark[@]}" large
# If rejax cannot be installed in time, its rows say so and jaxrl is still measured.
stage ppo 585 "${benchmark[@]}" ppo --peers rejax --install-seconds 90

if ((${#failed[@]})); then
    printf 'Failed or out of time: %s\n' "${failed[@]}" >&2
    exit 1
fi
echo "Passed in $SECONDS s."
