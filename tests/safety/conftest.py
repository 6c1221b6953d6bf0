import pytest

from jaxrl.cli.main import main
from tests.safety import parts


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts.received.clear()


@pytest.fixture
def command(capsys):
    """Run one, and return its exit status and all that it printed."""
    return lambda *words: (main(list(map(str, words))), "".join(capsys.readouterr()))
