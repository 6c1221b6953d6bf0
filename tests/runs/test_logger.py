import json
import threading

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
from matplotlib.figure import Figure

import jaxrl
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.reader import read_manifest
from jaxrl.runs.sync import sync_run
from jaxrl.telemetry.sink import Histogram, Image, SystemSample
from tests.telemetry.recording import PICTURE, Recorder


def column(path, key):
    return [json.loads(line)[key] for line in (path / "metrics.jsonl").read_text().splitlines()]


def test_a_script_gets_a_run_folder_sinks_and_the_monitor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads, sink = set(threading.enumerate()), Recorder()
    config = {"rate": np.float32(0.5), "layers": (4, 8), "api_key": "hunter2", "data": tmp_path}
    with jaxrl.Logger(name="my/net", config=config, sinks=[sink]) as logger:
        for step in range(3):
            nested = {"loss": jnp.bfloat16(step / 2), "done": jnp.array([step == 2])}
            logger.log({"train": nested, "big": 2**40, "nan": np.nan}, jnp.int32(step))
        logger.log_histogram("weights", jnp.arange(6).reshape(2, 3), 2)
        logger.log_image("frame", PICTURE, 2)

    path = logger.path
    assert path == tmp_path / "runs/net-001"
    assert set(threading.enumerate()) <= threads
    assert column(path, "train/loss") == [0, 0.5, 1]
    assert column(path, "train/done") == [0, 0, 1]
    assert (column(path, "big"), column(path, "nan")) == ([2**40] * 3, [None] * 3)
    assert (column(path, "update"), sink.steps(), sink.status) == ([1, 2, 3], [0, 1, 2], "finished")
    assert len(sink.of(SystemSample)) >= 2
    assert (sink.of(Histogram)[0].counts.sum(), len(sink.of(Image))) == (6, 1)
    stored = {"rate": 0.5, "layers": [4, 8], "data": str(tmp_path), "api_key": "${left_out:5198}"}
    assert jaxrl.load_run(path).config == sink.info.config == stored
    assert read_manifest(path)["steps"] == 2
    assert sync_run(path, ["tensorboard"]) == []


def test_a_figure_is_logged_as_it_looked_at_the_call(tmp_path):
    figure, sink = Figure(figsize=(2, 1), dpi=20, facecolor="none"), Recorder()
    left_half = figure.add_axes((0, 0, 0.5, 1), facecolor="red")
    with jaxrl.Logger(tmp_path, sinks=[sink]) as logger:
        logger.log_image("plot", figure, 1)
        left_half.set_facecolor("blue")
        logger.log_image("plot", figure, 2)
    first, second = (np.asarray(PIL.Image.open(image.path)) for image in sink.of(Image))
    assert first.shape == (20, 40, 3)
    assert (first[10, 10].tolist(), second[10, 10].tolist()) == ([255, 0, 0], [0, 0, 255])
    assert first[10, 30].tolist() == [255, 255, 255]


def test_a_histogram_or_an_image_does_not_overtake_the_rows_before_it(tmp_path):
    with jaxrl.Logger(tmp_path, sinks=[]) as logger:
        logger.log({"x/histogram": 2}, 1)
        logger.log_histogram("x", [1, 1, 4], 1)
        assert column(tmp_path, "step") == [1]
        logger.log({"x/image": 2}, 2)
        logger.log_image("x", PICTURE, 2)
        assert column(tmp_path, "step") == [1, 2]


def test_log_does_not_wait_for_the_device(tmp_path):
    @jax.jit
    def slow(x, rounds):
        return jax.lax.fori_loop(0, rounds, lambda _, x: x @ x / len(x), x).mean()

    ones = jnp.ones((512, 512))
    with jaxrl.Logger(tmp_path, sinks=[]) as logger:
        logger.log({"value": slow(ones, 1)}, 1)  # Compiles.
        value = slow(ones, 200)
        logger.log({"value": value}, 2)
        assert not value.is_ready()
    assert column(tmp_path, "value") == [1, 1]


def test_values_may_be_donated_or_changed_after_logging(tmp_path):
    increment = jax.jit(lambda count: count + 1, donate_argnums=0)
    count, buffer = jnp.zeros(()), np.zeros(1)
    with jaxrl.Logger(tmp_path, sinks=[]) as logger:
        for step in range(5):
            logger.log({"count": count, "buffer": buffer}, step)
            count = increment(count)
            buffer += 1
    assert column(tmp_path, "count") == column(tmp_path, "buffer") == [0, 1, 2, 3, 4]


def test_logging_inside_scan_and_vmap(tmp_path, capsys):
    def body(total, step):
        logger.log_in_jit({"total": total + step}, step)
        return total + step, None

    train = jax.jit(lambda: jax.lax.scan(body, 0, jnp.arange(50)))
    with jaxrl.Logger(tmp_path, sinks=[]) as logger:
        jax.block_until_ready(train())
        jax.vmap(lambda total: logger.log_in_jit({"total": total}, 50))(jnp.arange(2))
    assert column(tmp_path, "total") == [n * (n + 1) // 2 for n in range(50)] + [0, 1]
    train()
    jax.effects_barrier()
    assert capsys.readouterr().err.count("closed Logger") == 1


def log_steps(folder, method, stride, updates, dtype="i4"):
    with jaxrl.Logger(folder, sinks=[], options={"monitor.enabled": False}) as logger:

        def log(update):
            getattr(logger, method)({"x": 1}, update * stride)

        log = jax.jit(log) if method == "log_in_jit" else log
        for update in updates:
            log(jnp.array(update, dtype))


@pytest.mark.parametrize("method", ["log", "log_in_jit"])
def test_a_step_that_wraps_at_32_bits_is_logged_as_it_was_meant(tmp_path, method):
    log_steps(tmp_path, method, 10**9, range(5))
    assert column(tmp_path, "step") == [n * 10**9 for n in range(5)]
    assert read_manifest(tmp_path)["steps"] == 4 * 10**9


@pytest.mark.parametrize(
    ("updates", "dtype", "kept"), [(range(9), "i4", 5), (range(9), "u4", 5), ([0, 4, 1], "i4", 1)]
)
def test_one_that_has_two_readings_is_refused(tmp_path, updates, dtype, kept):
    with pytest.raises(jaxrl.InputError, match=r"step .* wrapped"):
        log_steps(tmp_path, "log_in_jit", 10**9, updates, dtype)
    assert column(tmp_path, "step") == [n * 10**9 for n in range(kept)]


def test_numbers_from_the_host_keep_their_bits_inside_jit(tmp_path):
    with jaxrl.Logger(tmp_path, sinks=[], options={"monitor.enabled": False}) as logger:
        jax.jit(lambda x: logger.log_in_jit({"x": x, "n": 2**40}, np.int64(5 * 10**9)))(1)
    assert (column(tmp_path, "step"), column(tmp_path, "n")) == ([5 * 10**9], [2**40])


@pytest.mark.parametrize(
    ("error", "status"),
    [(KeyError(), "failed"), (KeyboardInterrupt(), "interrupted"), (SystemExit(0), "finished")],
)
def test_an_exception_passes_through_and_loses_no_row(tmp_path, error, status):
    with pytest.raises(type(error)), jaxrl.Logger(tmp_path, sinks=[]) as logger:
        for step in range(500):
            logger.log({"x": step}, step)
        raise error
    assert column(tmp_path, "x") == list(range(500))
    assert read_manifest(tmp_path)["status"] == status
    RunFolder.reopen(tmp_path).close()


def test_a_folder_that_cannot_be_written_stops_the_script(tmp_path):
    with (
        pytest.raises(jaxrl.TrainingError, match=r"metrics\.jsonl"),
        jaxrl.Logger(tmp_path, sinks=[]) as logger,
    ):
        (tmp_path / "metrics.jsonl").unlink()
        (tmp_path / "metrics.jsonl").mkdir()
        logger.log({"x": 1}, 1)
    assert read_manifest(tmp_path)["status"] == "failed"


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda logger: logger.log({"x": jnp.ones(3)}, 1), r"shape \[3\]"),
        (lambda logger: logger.log({"x": "text"}, 1), "real number"),
        (lambda logger: logger.log({"x": Figure()}, 1), "log_image"),
        (lambda logger: logger.log({"a/b": 1, "a": {"b": 2}}, 1), "named 'a/b'"),
        (lambda logger: logger.log({"time": 1}, 1), "taken by an axis"),
        (lambda logger: logger.log({"x": 1}, 1.5), "integer"),
        (lambda logger: logger.log(1, {"x": 1}), "mapping"),
        (lambda logger: jax.jit(lambda x: logger.log({"x": x}, 1))(1), "log_in_jit"),
        (lambda logger: logger.__enter__(), "one run"),
    ],
)
def test_a_bad_call_is_refused_at_once_and_the_run_goes_on(tmp_path, misuse, message):
    with jaxrl.Logger(tmp_path, sinks=[], options={"monitor.enabled": False}) as logger:
        with pytest.raises(jaxrl.InputError, match=message):
            misuse(logger)
        logger.log({"x": 2}, 1e3)
    assert (column(tmp_path, "step"), (tmp_path / "system.jsonl").read_text()) == ([1000], "")
    with pytest.raises(jaxrl.InputError, match="inside the block"):
        logger.log({"x": 2}, 2)


@pytest.mark.parametrize(
    "arguments", [{"sinks": ["wand"]}, {"options": {"seed": 1}}, {"config": 3}]
)
def test_bad_settings_make_no_folder(tmp_path, arguments):
    with pytest.raises(jaxrl.InputError), jaxrl.Logger(tmp_path / "run", **arguments):
        pass
    assert not (tmp_path / "run").exists()
