import pytest

from tests.engine.harness import ruler_episodes, ruler_rollouts


@pytest.fixture(scope="session")
def rollouts():
    return ruler_rollouts(transitions=True)


@pytest.fixture(scope="session")
def whole_episodes():
    return ruler_episodes()
