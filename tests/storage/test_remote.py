"""Sources and destinations behind URLs."""

import os
import shutil

import numpy as np
import pytest
import s3fs
from helpers import CONTAINERS, RUN, assert_same, command, random, refused, snapshot, strings
from servers import web_server

import weightpack as wp

SMALL = {"w": random(30, 20), "a b#?%": random(3), "s": strings(b"x", b"")}
LARGE = {"a": np.arange(9_000_000, dtype=np.float32), "small": random(4), "z": random(3_000_000)}
FILES = [*CONTAINERS, "a.ckpt", "a.safetensors"]


@pytest.fixture
def web(tmp_path):
    with web_server(tmp_path) as server:
        yield server


@pytest.fixture
def s3(s3_options):
    return {"storage_options": s3_options}


@pytest.fixture
def bucket(tmp_path):
    return f"s3://bucket/{tmp_path.name}[1]"


def objects(s3, prefix):
    client = s3fs.S3FileSystem(**s3["storage_options"], use_listings_cache=False)
    keys = filter(client.isfile, client.find(prefix))
    return {key.split("/", 2)[2]: client.cat_file(key) for key in keys}


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", FILES[:-1])
def test_reading_over_http(tmp_path, web, name, ranges):
    web.ranges = ranges
    wp.save(tmp_path / name, SMALL)
    assert_same(wp.load(f"{web.url}/{name}"), SMALL)
    assert wp.verify(f"{web.url}/{name}").ok


def test_a_folder_that_cannot_be_listed(tmp_path, web):
    shutil.copytree(RUN, tmp_path / "run")
    for source in ("run/", "run/checkpoint", "run/model.ckpt-20.index"):
        assert wp.diff(RUN, f"{web.url}/{source}").equal
    command("ls", f"{web.url}/run")


@pytest.mark.parametrize("name", FILES)
def test_one_tensor_costs_little_more_than_its_bytes(tmp_path, web, name):
    wp.save(tmp_path / name, LARGE)
    np.testing.assert_array_equal(wp.open(f"{web.url}/{name}")["small"], LARGE["small"])
    assert web.sent < 0.005 * sum(array.nbytes for array in LARGE.values())
    assert_same(wp.load(f"{web.url}/{name}"), LARGE)


@pytest.mark.parametrize("name", ["a.ckpt", "a.npz", "a.h5"])
def test_small_tensors_share_requests(tmp_path, web, name):
    tensors = {f"{n * 7919 % 5003}": np.full(256, n, np.float32) for n in range(5000)}
    wp.save(tmp_path / name, tensors)
    wp.convert(f"{web.url}/{name}", tmp_path / "out.npz")
    assert web.requests < 40
    assert_same(wp.load(tmp_path / "out.npz"), tensors)


def test_failures_are_clear_and_keep_secrets(tmp_path, web):
    np.save(tmp_path / "w.npy", random(100_000))
    web.token = "?token=hush1"
    url = web.url.replace("//", "//user:hush2@")
    wp.convert(f"{url}/w.npy{web.token}", tmp_path / "out.npz")
    assert b"hush" not in (tmp_path / "out.npz").read_bytes()
    web.drop_after = 50_000
    for source, problem in (
        ("w.npy?token=hush3", "refused"),
        (f"gone.npy{web.token}", "does not exist"),
        (f"w.npy{web.token}", "Check the connection"),
    ):
        message = command("convert", f"{url}/{source}", tmp_path / "failed.npz", status=2).stderr
        assert problem in message
        assert "hush" not in message
    assert not (tmp_path / "failed.npz").exists()
    with refused("only read"):
        wp.save(f"{url}/a.npz", SMALL)


def test_a_file_that_changes_over_http(tmp_path, web):
    np.save(tmp_path / "w.npy", random(1000))
    archive = wp.open(f"{web.url}/w.npy")
    np.save(tmp_path / "w.npy", random(1000, seed=1))
    os.utime(tmp_path / "w.npy", (1, 1))
    with refused("changed while it was being read"):
        archive["w"]


@pytest.mark.parametrize(
    "tensors", [{"w": random(3), "a b#%": random(2)}, LARGE], ids=["small", "large"]
)
@pytest.mark.parametrize("name", FILES)
def test_s3_gets_the_same_bytes_as_a_disk(tmp_path, s3, bucket, name, tensors):
    wp.save(tmp_path / name, tensors)
    wp.save(f"{bucket}/{name}", tensors, **s3)
    assert objects(s3, bucket) == {name: data for name, data in snapshot(tmp_path).items() if data}
    wp.convert(f"{bucket}/{name}", f"{bucket}/copy.npz", **s3)
    assert_same(wp.load(f"{bucket}/copy.npz", **s3), tensors)


@pytest.mark.parametrize("name", FILES)
def test_a_failed_upload_leaves_the_earlier_archive(s3, bucket, name):
    failing = wp.edit({"a": np.ones(20_000_000, np.float32), "z": np.float32(1e9)}, dtype="float16")
    with refused("overflow"):
        wp.save(f"{bucket}/{name}", failing, **s3)
    assert objects(s3, bucket) == {}
    wp.save(f"{bucket}/{name}", {"w": random(2)}, **s3)
    before = objects(s3, bucket)
    with refused("in one step" if name == "a" else "overflow"):
        wp.save(f"{bucket}/{name}", failing, **s3)
    with refused("already exists"):
        wp.convert(RUN, f"{bucket}/{name}", **s3)
    assert objects(s3, bucket) == before
    if name != "a":
        wp.save(f"{bucket}/{name}", {"v": random(3)}, **s3)
        assert list(wp.load(f"{bucket}/{name}", **s3)) == ["v"]


def test_s3_errors(s3, bucket):
    wp.save(f"{bucket}/a.npz", SMALL, **s3)
    archive = wp.open(f"{bucket}/a.npz", **s3)
    wp.save(f"{bucket}/a.npz", SMALL | {"w": -SMALL["w"]}, **s3)
    with refused("changed while"):
        archive["w"]
    with refused("does not exist"):
        wp.open(f"{bucket}/b.npz", **s3)
    with refused("refused") as caught:
        wp.open(f"{bucket}/a.npz", storage_options=s3["storage_options"] | {"secret": "hush"})
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("format", ["npz", "h5", "directory"])
def test_a_run_on_s3(s3, bucket, format):
    run = wp.CheckpointManager(bucket, keep_last=1, keep_best=1, format=format, **s3)
    assert run.latest() is None
    for step in (9, 10, 11):
        run.save(step, {"w": random(3, seed=step)}, metrics={"loss": step}, background=step == 10)
    assert (run.steps(), run.best().step) == ([9, 11], 9)
    for source in (run.latest().path, bucket):
        assert_same(wp.load(source, **s3), {"w": random(3, seed=11)})
    run.clear()
    assert objects(s3, bucket) == {}


def test_workers_read_and_write_s3(tmp_path, s3, bucket):
    from distributed import Client

    wp.convert(RUN, f"{bucket}/in.h5", **s3)
    wp.convert(RUN, tmp_path / "out", dtype="bfloat16")
    with Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        wp.convert(
            f"{bucket}/in.h5",
            f"{bucket}/out",
            dtype="bfloat16",
            executor=client.get_executor(),
            **s3,
        )
    assert objects(s3, f"{bucket}/out") == {
        n: data for n, data in snapshot(tmp_path).items() if data
    }
