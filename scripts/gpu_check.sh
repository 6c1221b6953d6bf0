#!/usr/bin/env bash
# Check jaxrl on a GPU in ten minutes, with no network: the main job, the tests marked `gpu`, the
# benchmark against plain JAX, and a profile.
#
#   scripts/gpu_check.sh [--wheels DIR] [OUT_DIR]
#
# Python needs JAX's CUDA build, pytest and hypothesis. What else it lacks can come as wheels, from DIR or
# else .whl, and is unpacked into a temporary folder. PYTHON chooses the interpreter. The figures
# go to OUT_DIR/figures.json, the main job to OUT_DIR/run and the profile to OUT_DIR/profiled.
# --rehearse runs it at tiny sizes with no GPU.
# Exit status: 0 passed, 1 a stage failed or ran out of time, 2 a package or the GPU is missing.
# A missed speed target is shown in its table and does not fail the check.
set -uo pipefail

root=$(realpath "$(dirname "$0")/..")
python=${PYTHON:-python3} wheels=$root/.whl smoke=()
[[ $python == */* ]] && python=$(realpath -s "$python")
while [[ ${1:-} == --* ]]; do
    case $1 in
    --wheels) wheels=$(realpath -e "${2:-}") && shift 2 || exit 2 ;;
    --rehearse) smoke=(--smoke) && shift ;;
    *) echo "usage: $0 [--wheels DIR] [--rehearse] [OUT_DIR]" >&2 && exit 2 ;;
    esac
done
out=$(realpath -m "${1:-${OUT:-runs}/gpu-check-$(date +%Y%m%d-%H%M%S)}")
cd "$root" || exit 2

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
if compgen -G "$wheels/*.whl" >/dev/null; then
    "$python" -m pip install -q --no-index --no-deps --target "$site" "$wheels"/*.whl || exit 2
fi
export PYTHONPATH=$root:$site${PYTHONPATH:+:$PYTHONPATH}

if ! "$python" scripts/check_packages.py pytest hypothesis; then
    echo "Install \".[cuda,test]\" for $python, or give the wheels in --wheels." >&2
    exit 2
fi
if ((!${#smoke[@]})) && ! "$python" -c 'import jax; print(jax.devices("cuda"))' 2>/dev/null; then
    if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
        echo "This machine has a GPU, but JAX cannot use it. Run pip install -e \".[cuda]\"," \
            "and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES." >&2
    else
        echo "No NVIDIA GPU was found, so nothing was checked." \
            "scripts/benchmark.py also runs on a CPU." >&2
    fi
    exit 2
fi
mkdir -p "$out" || exit 2

failed=()
# stage NAME MOST_SECONDS COMMAND...: no stage runs past the ten minutes either.
stage() {
    local name=$1 left=$((575 - SECONDS)) most=$2
    shift 2
    ((left < most)) && most=$left
    if ((most <= 0)); then
        failed+=("$name (no time left)")
        return
    fi
    timeout --kill-after=5 "$most" "$@" > >(tee "$out/$name.log") 2>&1 &
    wait $! || failed+=("$name (see $out/$name.log)")
}
# `timeout` gives its command a process group of its own, which Ctrl-C does not reach.
trap 'kill $(jobs -p) 2>/dev/null; exit 130' INT TERM

stage train 90 "$python" -m jaxrl.train --config cartpole --run-dir "$out/run"
stage tests 220 "$python" -m pytest -q -rs tests/*/test_*_on_gpu.py
stage benchmark $((525 - SECONDS)) "$python" scripts/benchmark.py gpu --repeats 2 --minutes 0 --peers "" \
    --out "$out/figures.json" "${smoke[@]}"
# Last, as the profiler is the likeliest to crash, and to leave the GPU unusable when it does.
stage profile 90 "$python" -m jaxrl.train --config cartpole --profile --run-dir "$out/profiled" \
    stop_at_return=null total_steps=2e6

if ((${#failed[@]})); then
    printf 'Failed or out of time: %s\n' "${failed[@]}" >&2
    exit 1
fi
echo "Passed in $SECONDS s. Results: $out"
