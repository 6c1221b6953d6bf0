"""Point the notebooks' install cells at the repository.

python scripts/set_repository.py https://github.com/OWNER/jaxrl
"""

import argparse
import json
from pathlib import Path

NOTEBOOKS = Path(__file__).parents[1] / "docs" / "notebooks"


def set_repository(notebook: Path, url: str) -> None:
    content = json.loads(notebook.read_text(encoding="utf-8"))
    for cell in content["cells"]:
        cell["source"] = [
            f"REPOSITORY = {json.dumps(url)}\n" if line.startswith("REPOSITORY = ") else line
            for line in cell["source"]
        ]
    notebook.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="anything that `git clone` takes")
    url = parser.parse_args().url
    for notebook in NOTEBOOKS.glob("*.ipynb"):
        set_repository(notebook, url)
