"""Point the notebooks' install cells at the repository.

python scripts/set_repository.py https://github.com/OWNER/jaxrl
"""

import argparse
import json
import re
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
    parser.add_argument("url", help="such as https://github.com/OWNER/jaxrl")
    url = parser.parse_args().url.removeprefix("git+")
    if not re.fullmatch(r"(https?|ssh|file)://[\w.:/@%+~-]+", url):
        parser.error(f"pip cannot install from {url!r}. Give an https://, ssh:// or file:// URL.")
    for notebook in NOTEBOOKS.glob("*.ipynb"):
        set_repository(notebook, url)
