"""From the path that a user gives to the checkpoint that it means."""

import os
import shutil
import tarfile

import numpy as np
import pytest
from helpers import RUN, refused, tf_write, warns

import weightpack as wp


def write(prefix, value):
    return tf_write(prefix, {"w": np.float32(value)})


def name_in_state_file(folder, recorded, **options):
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{recorded}"\n', **options)


def value(source):
    return wp.load(source)["w"]


def test_any_file_of_a_checkpoint_means_the_checkpoint(tmp_path):
    write(tmp_path / "m", 1)
    (tmp_path / "m.meta").write_bytes(b"\x0a\x00")
    name_in_state_file(tmp_path, "m")
    files = sorted(tmp_path.iterdir())
    assert [value(source) for source in (*files, files, tmp_path, tmp_path / "m")] == [1] * 7


def test_a_copied_folder_gives_its_own_weights(tmp_path):
    name_in_state_file(write(tmp_path / "a" / "m", 1).parent, tmp_path / "a" / "m")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    write(tmp_path / "b" / "m", 2)
    assert value(tmp_path / "b") == 2


@pytest.mark.parametrize("recorded", [r"C:\\runs\\mé-1", r"/gone/m\303\251-1", "../mé-1"])
def test_a_stale_path_in_the_state_file(tmp_path, recorded):
    write(tmp_path / "mé-1", 0)
    for step in (1, 2):
        write(tmp_path / "run" / f"mé-{step}", step)
    name_in_state_file(tmp_path / "run", recorded, encoding="utf-8-sig", newline="\r\n")
    assert value(tmp_path / "run") == 1


def test_a_step_that_is_not_there_gives_the_highest_whole_one(tmp_path):
    for step in (9, 20, 100):
        write(tmp_path / f"m-{step}", step)
    name_in_state_file(tmp_path, "m-200")
    with warns("m-100"):
        assert wp.open(tmp_path).step == 100
    (tmp_path / "m-100.data-00000-of-00001").unlink()
    with warns("m-20"):
        assert value(tmp_path) == 20
    with warns("m-20"):
        assert not wp.verify(tmp_path).ok


def test_paths_are_literal(tmp_path):
    write(tmp_path / "s1" / "m", 1)
    write(tmp_path / "s[1]" / "m", 2)
    assert value(tmp_path / "s[1]") == 2


def test_the_step_is_in_the_name_or_else_in_global_step(tmp_path):
    tensors = {"global_step": np.int64(5)}
    assert [wp.open(tf_write(tmp_path / name, tensors)).step for name in ("a", "b-7")] == [5, 7]


def test_numbers_that_are_not_steps(tmp_path):
    for name in ("resnet_v1_50.ckpt", "resnet_v1_101.ckpt"):
        write(tmp_path / name, 1)
    with refused("several unrelated checkpoints.*resnet_v1_101"):
        wp.open(tmp_path)


@pytest.mark.parametrize("part", ["m.index", "m.data-00000-of-00001"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda f: f.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda f: f.write_bytes(f.read_bytes()[:-2]), "truncated"),
        (lambda f: f.unlink(), "is missing"),
    ],
)
def test_a_broken_part_is_named_with_its_cause(tmp_path, part, spoil, cause):
    write(tmp_path / "m", 1)
    spoil(tmp_path / part)
    with refused(f"{part}.*{cause}"):
        wp.open(tmp_path)


def test_a_folder_with_only_a_tar_file_names_it(tmp_path):
    with tarfile.open(tmp_path / "m.tar.gz", "w:gz") as packed:
        packed.add(RUN, "run")
    with refused("'m.tar.gz'. Give the path"):
        wp.open(tmp_path)


@pytest.mark.parametrize(
    ("content", "seems"),
    [
        (b"", "empty"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b"<!DOCTYPE html>", "web page"),
        (b"hi", "no format"),
    ],
)
def test_a_file_of_another_kind(tmp_path, content, seems):
    (tmp_path / "model").write_bytes(content)
    with refused(f"{seems}.*We read"):
        wp.open(tmp_path / "model")


def test_a_wrong_prefix_gets_a_hint():
    with refused("does not exist.*'model.ckpt-20'"):
        wp.open(RUN / "model.ckpt")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_called_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "m.npz")
    with refused("m.npz is a pipe"):
        wp.open(tmp_path / "m.npz")


def test_a_small_step_of_a_run_outlives_its_pruning(tmp_path):
    run = wp.CheckpointManager(tmp_path, format="directory", keep_last=1)
    run.save(1, {"w": np.ones(2), "s": np.array([b"a"], object)})
    with wp.open(tmp_path) as archive:
        run.save(2, {"w": np.zeros(2)})
        assert (archive["w"].tolist(), archive["s"].tolist()) == ([1, 1], [b"a"])


def test_a_hugging_face_folder_gives_the_file_that_from_pretrained_takes(tmp_path):
    wp.save(tmp_path / "model.safetensors", {"w": np.ones(2)})
    wp.save(tmp_path / "tf_model.h5", {"other": np.ones(2)})
    with refused("several"):
        wp.load(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    assert list(wp.load(tmp_path)) == ["w"]
