#!/usr/bin/env bash
# Build Colab's package set, and install the committed jaxrl and the notebooks' suites over it as
# they do. Then execute every notebook, and run one case of each quick test. Arguments go to
# pytest in place of that: `-m ""` runs every test, in about two hours on two cores.
# PYTHON must be 3.13, as Colab's is.
set -euo pipefail
cd "$(dirname "$0")/.."

environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT
"${PYTHON:-python3.13}" -m venv "$environment"
source "$environment/bin/activate"
pip install --quiet -r scripts/colab-packages.txt

# These are loaded or tied to the GPU driver before a notebook's first cell runs.
fixed() { pip freeze | grep -E '^(jax|jaxlib|numpy|pandas|matplotlib|ipython|ipykernel)=='; }
before=$(fixed)
pip install --quiet "jaxrl[test] @ git+file://$PWD"
pip install --quiet playground "mujoco<4" "mujoco-mjx<4" jaxmarl pgx
diff <(echo "$before") <(fixed) || { echo "Installing replaced these packages." >&2; exit 1; }

if (($#)); then
    pytest -n 2 "$@"
else
    pytest -n 2 -m "" -rs --dist worksteal tests/test_notebooks.py
    pytest -n 2 --one-case-each
fi
