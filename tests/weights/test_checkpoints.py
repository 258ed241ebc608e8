import errno
import json
import math
import shutil
from contextlib import nullcontext
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lmc.errors import TransientError, UserError
from lmc.weights import arrays
from lmc.weights.arrays import Damaged, checksum
from lmc.weights.checkpoints import Checkpoint, CheckpointWriter
from lmc.weights.run_status import saved_steps
from lmc.weights.storage import locate
from tests.runs import contents

VALUES = np.random.default_rng(0).standard_normal((64, 32), np.float32)


def placed(values, *axes):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*axes)))


def save(writer, step, score=None, measure="all", **notes):
    writer.save(step, {"params.w": placed(VALUES + step, "a", "b")}, notes, score, measure)
    writer.wait()


def load(path, dtype=jnp.float32):
    one_device = NamedSharding(Mesh(jax.devices()[:1], ("a",)), PartitionSpec())
    like = jax.ShapeDtypeStruct(VALUES.shape, dtype, sharding=one_device)
    return Checkpoint.open(locate(path)).read_params({"w": like})["w"]


@pytest.fixture
def folder(tmp_path):
    return locate(tmp_path / "checkpoints")


def test_checksums_do_not_depend_on_the_sharding():
    sums = {int(checksum(placed(VALUES, *axes))) for axes in [(), ("a", "b"), (None, ("b", "a"))]}
    assert sums == {int(checksum(VALUES))}


@pytest.mark.parametrize("values", [VALUES, VALUES.T[::2], np.int32(-7), np.float32("nan")])
def test_the_host_finds_the_checksum_that_a_device_does(values):
    assert arrays.entries({"w": placed(values)})["w"].checksum == int(checksum(values))


def test_checksums_see_any_bit_and_any_reordering():
    changed = [VALUES, VALUES[::-1], VALUES[:, ::-1], -VALUES, np.zeros_like(VALUES)]
    for bit in range(32):
        changed.append(VALUES.copy())
        changed[-1].view(np.uint32)[bit, 3] ^= 1 << bit
    assert len({int(checksum(values)) for values in changed}) == len(changed)


def test_best_and_last_survive_a_restart_and_a_nan(folder, tmp_path, monkeypatch):
    writer = CheckpointWriter(folder)
    for step, loss in [(1, 3.0), (2, 1.0), (3, 2.0)]:
        save(writer, step, loss)
    writer = CheckpointWriter(folder)
    assert not writer.improves(1.5, "all") and not writer.improves(math.nan, "all") and writer.improves(0.5, "all")
    for step, loss in [(4, 1.5), (5, math.nan)]:
        save(writer, step, loss)
    assert (writer.best.step, saved_steps(folder)) == (2, [2, 5])

    shutil.move(folder, tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(load("moved/5"), VALUES + 5)
    np.testing.assert_array_equal(load("moved/2", jnp.bfloat16), (VALUES + 2).astype(jnp.bfloat16))


def test_scores_of_different_measures_are_never_compared(folder):
    writer = CheckpointWriter(folder)
    save(writer, 1, 1.0, "two batches")
    save(writer, 2, 5.0, "all")
    save(writer, 3, 6.0, "all", keep=True)
    save(writer, 4, None, None)
    assert (writer.best.step, saved_steps(folder)) == (2, [1, 2, 3, 4])
    save(writer, 4, 4.0, "all")  # scored after it was saved
    assert (CheckpointWriter(folder).best.step, saved_steps(folder)) == (4, [1, 3, 4])


def largest_file(path):
    return max((file for file in path.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


def flip(file, place):
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)


def test_every_kind_of_damage_is_noticed_and_named(folder, tmp_path):
    save(CheckpointWriter(folder), 7, 1.25)
    harms = [
        lambda path: flip(largest_file(path), 2000),
        lambda path: largest_file(path).write_bytes(b"short"),
        lambda path: shutil.rmtree(path / "arrays"),
        lambda path: (path / "checkpoint.json").unlink(),
        lambda path: (path / "checkpoint.json").write_text("[]"),
        lambda path: flip(path / "checkpoint.json", (path / "checkpoint.json").read_text().index("1.25")),
    ]
    for number, harm in enumerate(harms):
        copy = tmp_path / str(number)
        shutil.copytree(folder, copy)
        harm(copy / "7")
        CheckpointWriter(locate(copy))
        with pytest.raises(Damaged, match=f"{copy}/7 is damaged"):
            load(copy / "7")
        assert (copy / "7").exists()


@pytest.mark.parametrize("pattern", ["checkpoint.json", "arrays/manifest.ocdbt", "arrays/ocdbt.process_0/d/*"])
def test_a_file_that_the_system_will_not_read_is_not_taken_for_damage(folder, monkeypatch, pattern):
    monkeypatch.setattr(arrays, "READ_PAUSES", (0,))
    save(CheckpointWriter(folder), 7)
    for file in list(Path(folder, "7").glob(pattern)):
        file.unlink()
        file.symlink_to(file.name)  # a loop, which fails for root too
    with pytest.raises(TransientError, match="left as it is"):
        load(folder / "7")


def test_a_checkpoint_of_another_shape_is_refused(folder):
    save(CheckpointWriter(folder), 1)
    assert json.loads((folder / "1/checkpoint.json").read_text())["entries"]["params.w"][:2] == [[64, 32], "float32"]
    with pytest.raises(UserError, match="another model"):
        Checkpoint.open(folder / "1").read({"params.w": jax.ShapeDtypeStruct((3,), jnp.float32)})


def test_a_newer_checkpoint_is_refused_and_not_taken_for_a_damaged_one(folder):
    (folder / "1").mkdir(parents=True)
    (folder / "1/checkpoint.json").write_text('{"format_version": 3, "of": "another layout"}')
    with pytest.raises(UserError, match=r"format version 3.*upgrade"):
        CheckpointWriter(folder)


def test_what_a_kill_left_unfinished_is_ignored_and_then_removed(folder):
    save(CheckpointWriter(folder), 5)
    for step in (2, 10):  # half deleted, and half written
        shutil.copytree(folder / "5", folder / str(step))
        (folder / f"{step}.unfinished").touch()
    assert saved_steps(folder) == [5]
    save(CheckpointWriter(folder), 10)
    assert [path.name for path in folder.iterdir()] == ["10"]


def test_a_full_disk_costs_only_the_save_in_hand(folder, monkeypatch):
    writer = CheckpointWriter(folder)
    save(writer, 1, 2.0)
    start_writing = arrays.start_writing

    def onto_a_full_disk(*arguments):
        wait = start_writing(*arguments)

        def fail():
            wait()
            raise OSError(errno.ENOSPC, "No space left on device")

        return fail

    monkeypatch.setattr(arrays, "start_writing", onto_a_full_disk)
    with pytest.raises(TransientError, match=r"checkpoints/2: No space left on device. Free some space"):
        save(writer, 2, 1.0)
    assert [path.name for path in folder.iterdir()] == ["1"]
    np.testing.assert_array_equal(load(folder / "1"), VALUES + 1)


@pytest.mark.parametrize("name", ["a[1]", "proj [old]/run", "lr$\\x$", "a*b?", "gs:/x", "é %41 #{a}"])
def test_a_checkpoint_is_saved_and_read_under_any_name(tmp_path, name):
    writer = CheckpointWriter(locate(tmp_path / name))
    save(writer, 1), save(writer, 2)
    assert all(file.is_relative_to(tmp_path / name / "2") for file in tmp_path.rglob("*") if file.is_file())
    np.testing.assert_array_equal(load(tmp_path / name / "2"), VALUES + 2)
    np.testing.assert_array_equal(load((tmp_path / name).rename(tmp_path / "plain") / "2"), VALUES + 2)


@pytest.mark.parametrize("name", ["a[1]", "lr\\x"])
def test_what_the_first_release_saved_under_such_a_name_opens(tmp_path, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setattr(arrays, "plain_path", nullcontext)
        patch.setattr(arrays, "check_written", lambda *arguments: None)
        save(CheckpointWriter(locate(tmp_path / name)), 1)
    before = contents(tmp_path)
    assert tmp_path / name / "1/arrays/manifest.ocdbt" not in before
    np.testing.assert_array_equal(load(tmp_path / name / "1"), VALUES + 1)
    assert contents(tmp_path) == before


def test_nothing_is_pruned_for_a_checkpoint_that_does_not_open(tmp_path, monkeypatch):
    writer = CheckpointWriter(locate(tmp_path / "a[1]"))
    save(writer, 1)
    monkeypatch.setattr(arrays, "plain_path", nullcontext)  # Orbax then reports success, and writes no index
    with pytest.raises(TransientError, match="Cannot write checkpoint"):
        save(writer, 2)
    assert saved_steps(writer.folder) == [1]


def test_a_name_that_a_bucket_cannot_take_is_refused():
    with pytest.raises(UserError, match="pattern"):
        locate("gs://bucket/run[1]")


@pytest.mark.slow
def test_hundreds_of_sharded_arrays_are_saved_and_read_with_one_collective_in_flight(folder, monkeypatch):
    def watched(array):
        in_flight.append(sum(not total.is_ready() for total in sums))
        sums.append(checksum(array))
        return sums[-1]

    sums, in_flight = [], []
    monkeypatch.setattr(arrays, "checksum", watched)
    values = {f"params.{number}": placed(VALUES + number, "a", "b") for number in range(300)}
    writer = CheckpointWriter(folder)
    writer.save(1, values, {})
    writer.wait()
    jax.tree.map(np.testing.assert_array_equal, Checkpoint.open(folder / "1").read(values), values)
    assert in_flight == [0] * 600
