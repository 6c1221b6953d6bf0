import os
import shutil
import tempfile
from importlib.metadata import version
from unittest import mock

import pytest
from hypothesis import settings

from jaxrl.cli.process import collect_garbage_less_often
from jaxrl.support import cache
from tests import shapes

# Trackio reads its variable once, when it is imported.
_trackio_folder = tempfile.TemporaryDirectory()
os.environ.update(
    TRACKIO_DIR=_trackio_folder.name,
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    MPLBACKEND="Agg",
    JAX_NUM_CPU_DEVICES="2",
    JAX_NUMPY_RANK_PROMOTION="raise",
    JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",  # Recording them slows lowering.
)
# Compiling is most of the tests' time, and these cut it to a third. A GPU's tests, and those
# that run a command as a user would, go without.
QUICK_COMPILING = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):
    QUICK_COMPILING += " --xla_cpu_use_fusion_emitters=false --xla_cpu_opt_preset=FAST_COMPILE"
    QUICK_COMPILING += " --xla_llvm_disable_expensive_passes=true"
if not shutil.which("nvidia-smi"):
    os.environ["XLA_FLAGS"] = f"{QUICK_COMPILING} {os.environ.get('XLA_FLAGS', '')}".strip()

shapes.install()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
collect_garbage_less_often()


def pytest_addoption(parser):
    parser.addoption("--one-case-each", action="store_true", help="of each parametrised test")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case-each"):
        items[:] = {(item.path, item.originalname): item for item in items}.values()


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests build the same programs. Each session starts with none."""
    import jax

    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["XDG_CACHE_HOME"] = str(shared / "cache")
    jax.config.update("jax_compilation_cache_dir", str(cache.cache_folder(cache.OF_JAX)))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def rank_promotion():
    """For another project's environments, which rely on it."""
    import jax

    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def gpu_forms():
    """A context in which what is written differently for each device is traced as for a GPU."""

    def choose(*arguments, default, cuda=None, **_):
        return (cuda or default)(*arguments)

    return lambda: mock.patch("jax.lax.platform_dependent", choose)


@pytest.fixture(scope="session")
def rollouts():
    from tests.core.harness import ruler_rollouts

    return ruler_rollouts(transitions=True)


@pytest.fixture(scope="session")
def whole_episodes():
    from tests.core.harness import ruler_episodes

    return ruler_episodes()
