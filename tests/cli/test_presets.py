import re

import pytest

from jaxrl.cli.main import main
from jaxrl.config import presets
from jaxrl.config.loading import load_config
from jaxrl.support.errors import InputError

TEXT = "# Swing up.\ntotal_steps: 1e6\nenv.id: Pendulum-v1\nalgorithm.name: ppo\n"


@pytest.fixture
def one_preset(tmp_path, monkeypatch):
    (tmp_path / "pendulum.yaml").write_text(TEXT)
    monkeypatch.setattr(presets, "_folder", lambda: tmp_path)


def test_listing_and_printing(one_preset, capsys):
    assert main(["presets"]) == 0
    assert re.search(r"pendulum +Pendulum-v1 +ppo +1,000,000 +Swing up\.", capsys.readouterr().out)
    assert main(["presets", "pendulum"]) == 0
    assert capsys.readouterr().out == TEXT


@pytest.mark.parametrize("find", [load_config, presets.preset_path])
@pytest.mark.parametrize("name", ["pendulm", "pendulum.yaml"])
def test_an_unknown_preset_gets_the_nearest(one_preset, find, name):
    with pytest.raises(InputError, match="Did you mean 'pendulum'"):
        find(name)


@pytest.mark.parametrize("name", presets.preset_names())
def test_every_bundled_preset_loads_and_describes_itself(name):
    assert load_config(name).total_steps > 0
    assert presets.preset_summary(name)
