#!/usr/bin/env bash
# Build Colab's package set, install the committed jaxrl over it as a notebook does, and run the
# tests, which execute the notebooks. Arguments go to pytest. PYTHON must be 3.13, as Colab's is.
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
diff <(echo "$before") <(fixed) || { echo "Installing jaxrl replaced these packages." >&2; exit 1; }

pytest -n 2 -m "" "$@"
