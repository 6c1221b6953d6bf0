import numpy as np
import pytest

from jaxrl import InputError
from jaxrl.runs import checkpoints
from jaxrl.runs.checkpoints import Checkpoint, Notes
from tests.small_runs import save_checkpoint


def save(folder, steps, keep=3):
    arrays = {"params/a": np.arange(3, dtype="f4") + steps, "params/b": np.int32([steps])}
    save_checkpoint(folder, Checkpoint(arrays, Notes(steps=steps)), keep)
    return folder / "checkpoints" / f"step-{steps:015}.npz"


def contents(checkpoint):
    return {k: (a.dtype, a.tolist()) for k, a in checkpoint.arrays.items()}, repr(checkpoint.notes)


def test_no_flipped_byte_or_cut_goes_unnoticed(tmp_path, capsys):
    save(tmp_path, 1)
    older = contents(checkpoints.load_latest(tmp_path))
    file = save(tmp_path, 2)
    newer, data = contents(checkpoints.load_latest(tmp_path)), file.read_bytes()
    flips = [
        data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :]
        for at in range(len(data))
        for bits in (0x01, 0xFF)
    ]
    fallbacks = 0
    for damaged in flips + [data[:length] for length in range(0, len(data), 7)]:
        file.write_bytes(damaged)
        loaded = contents(checkpoints.load_latest(tmp_path))
        fell_back = "Falling back" in capsys.readouterr().err
        # Some bytes, such as a timestamp, are no part of what was saved.
        assert loaded == (older if fell_back else newer)
        fallbacks += fell_back
    assert fallbacks > len(data)


def test_a_pickle_is_not_loaded(tmp_path):
    arrays = {"params/a": np.array([{}], object)}
    save_checkpoint(tmp_path, Checkpoint(arrays, Notes(steps=1)), 1)
    with pytest.raises(InputError, match="no older checkpoint"):
        checkpoints.load_latest(tmp_path)


def test_a_link_to_nothing_is_damage(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "checkpoints" / "step-2.npz").symlink_to(tmp_path / "gone")
    assert checkpoints.load_latest(tmp_path).notes.steps == 1


def test_a_damaged_checkpoint_does_not_push_out_sound_ones(tmp_path):
    save(tmp_path, 9).write_text("")
    checkpoints.set_aside_newer(tmp_path, 5)
    kept = [save(tmp_path, steps, keep=2) for steps in (6, 7, 8)][1:]
    assert sorted((tmp_path / "checkpoints").glob("*.npz")) == kept
    assert len(list((tmp_path / "checkpoints").glob("*.damaged"))) == 1
