"""Flips and cuts bytes throughout each format. Set WEIGHTPACK_STRIDE=1 to visit every byte."""

import os

import pytest
from helpers import fingerprint, roles
from samples import WITH_CHECKSUMS, WITHOUT_CHECKSUMS

import weightpack as wp

pytestmark = pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")


def spoiled(folder):
    """Spoils one file at a time, in place."""
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        whole = file.read_bytes()
        stride = int(os.environ.get("WEIGHTPACK_STRIDE", len(whole) // 300 | 1))  # odd: each bit
        for at in range(0, len(whole), stride):
            flipped = whole[:at] + bytes([whole[at] ^ (1 << at % 8)]) + whole[at + 1 :]
            for kind, data in (("flip", flipped), ("cut", whole[:at])):
                file.unlink()  # ext4 would flush a file that is emptied and written again
                file.write_bytes(data)
                yield f"{kind} at {at} of {file.name}"
        file.write_bytes(whole)


def outcome(source, with_roles):
    try:
        return fingerprint(wp.load(source)), with_roles and roles(source)
    except wp.WeightpackError:
        return None


@pytest.mark.parametrize("kind", WITH_CHECKSUMS)
def test_the_right_tensors_or_an_error(tmp_path, kind):
    source = tmp_path / WITH_CHECKSUMS[kind](tmp_path)
    whole = outcome(source, with_roles=True)
    assert whole is not None
    for what in spoiled(tmp_path):
        assert outcome(source, with_roles=True) in (None, whole), what


@pytest.mark.parametrize("kind", WITHOUT_CHECKSUMS)
def test_no_other_exception_where_there_are_no_checksums(tmp_path, kind):
    source = tmp_path / WITHOUT_CHECKSUMS[kind](tmp_path)
    assert outcome(source, with_roles=False) is not None
    assert None in [outcome(source, with_roles=False) for _ in spoiled(tmp_path)]


def test_verify_sees_damage_that_only_numpy_would_meet(tmp_path):
    file = tmp_path / WITH_CHECKSUMS["npz"](tmp_path)
    file.write_bytes(file.read_bytes().replace(b"(2, 3)", b"(3, 2)", 1))
    assert "ZIP structure" in wp.verify(file).problems[0]


@pytest.mark.parametrize("data", [b"PK\3\4PK\5\6" + bytes(9)])
def test_what_the_fuzzer_found(tmp_path, data):
    (tmp_path / "source").write_bytes(data)
    assert outcome(tmp_path / "source", with_roles=False) is None


@pytest.mark.parametrize("word", [b'"a/w":', b'"weightpack":', b'"n":'])
def test_a_flipped_name_does_not_turn_the_checksums_off(tmp_path, word):
    data = bytearray((file := tmp_path / WITH_CHECKSUMS["our safetensors"](tmp_path)).read_bytes())
    data[data.index(word) + 1] ^= 2
    file.write_bytes(data)
    with pytest.raises(wp.DamagedError):
        wp.open(file)


def test_safetensors_keeps_bookkeeping_of_any_dtype(tmp_path):
    source = tmp_path / WITH_CHECKSUMS["object checkpoint"](tmp_path)
    wp.convert(source, copy := tmp_path / "a.safetensors")
    assert "_CHECKPOINTABLE_OBJECT_GRAPH" in wp.load(copy)
    assert wp.diff(source, copy).equal
