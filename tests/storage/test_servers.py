"""Servers that fail, redirect, withhold or lack something, and processes that share them."""

import json
import os
import shutil
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import numpy as np
import pytest
from helpers import RUN, assert_same, python, random, refused
from servers import ftp_server, s3_with_policy, sftp_server, web_server

import weightpack as wp
from weightpack._storage import failures, locate

SMALL = {"w": random(30, 20), "b": random(3)}
LARGE = {f"w{n}": random(2_500_000, seed=n) for n in range(4)}
FILES = ["a", "a.npz", "a.h5", "a.ckpt", "a.safetensors"]
QUERY = "sig=ab%2Fc%3d%7E+x&se=2026-01-01T00%3A00&list=[1]|%41&empty"


@pytest.fixture
def web(tmp_path):
    wp.save(tmp_path / "m.npz", SMALL)
    with web_server(tmp_path) as server:
        yield server


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(failures, "time", types.SimpleNamespace(sleep=taken.append, time=time.time))
    return taken


@pytest.fixture
def s3(s3_options):
    return s3_options


@pytest.fixture
def bucket(tmp_path):
    return f"s3://bucket/{tmp_path.name}"


@pytest.fixture(params=[ftp_server, sftp_server], ids=["ftp", "sftp"])
def session(request, tmp_path):
    with request.param(tmp_path) as server:
        yield server


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_a_passing_error_is_tried_again(web, pauses, status):
    web.interfere = lambda request: web.requests % 2 and (status,)
    assert_same(wp.load(f"{web.url}/m.npz"), SMALL)
    assert pauses


def test_retries_are_bounded_and_honour_the_server(web, pauses):
    for answer, problem, least in (
        ((503,), "HTTP 503", [0.2, 0.5, 1, 2]),
        ((429, {"Retry-After": "25"}), "pause of 25 s", [25, 25]),
        ((503, {"Retry-After": formatdate(time.time() + 45, usegmt=True)}), "pause of", [35]),
        ((503, {"Retry-After": "soon"}), "HTTP 503", [0.2, 0.5, 1, 2]),
        ((429, {"Retry-After": "3600"}), "pause of 3,600 s", []),
        ((400,), "rejects", []),
    ):
        pauses.clear()
        web.interfere = lambda request, answer=answer: answer
        with refused(problem):
            wp.load(f"{web.url}/m.npz")
        assert all(pause >= floor for pause, floor in zip(pauses, least, strict=True))


def test_a_body_that_is_cut_short_is_fetched_again(web, pauses):
    def cut_once(request):
        web.drop_after = 10 if web.requests == 3 else float("inf")

    web.interfere = cut_once
    assert_same(wp.load(f"{web.url}/m.npz"), SMALL)
    assert len(pauses) == 1


@pytest.mark.parametrize("redirect", [None, "relative", "absolute"])
def test_a_signed_url_arrives_as_it_is(tmp_path, web, redirect):
    shutil.copy(tmp_path / "m.npz", tmp_path / "m: é=.npz")
    target = f"/m%3a%20%C3%A9%3D.npz?{QUERY}"
    moved = {"Location": (web.url if redirect == "absolute" else "") + target.replace("%20", " ")}
    web.interfere = lambda request: request.path == "/old.npz" and (302, moved)
    assert_same(wp.load(web.url + ("/old.npz" if redirect else target)), SMALL)
    assert set(web.paths) - {"/old.npz"} == {target}


@pytest.mark.parametrize(
    "to", ["/loop?key=hush2", "ftp://u:hush3@127.0.0.1/?key=hush2", "//[?hush2"]
)
def test_a_bad_redirect_keeps_secrets(web, pauses, to):
    web.interfere = lambda request: (302, {"Location": to})
    with refused("m.npz") as caught:
        wp.load(f"{web.url}/m.npz?token=hush1")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_server_that_calls_everything_html(tmp_path, web, ranges):
    web.content_type, web.ranges = "text/html", ranges
    shutil.copytree(RUN, tmp_path / "run")
    page = 200, {"Content-Type": "text/html"}, b"\n<!DOCTYPE html><p>Index"
    web.interfere = lambda request: request.path == "/run" and page
    assert_same(wp.load(f"{web.url}/m.npz"), SMALL)
    assert wp.diff(RUN, f"{web.url}/run").equal


@pytest.mark.parametrize("name", FILES)
def test_ftp_and_sftp_both_ways(tmp_path, session, name):
    url, options, _ = session
    wp.save(f"{url}/new/{name}", SMALL, storage_options=options)
    assert_same(wp.load(tmp_path / "new" / name), SMALL)
    assert_same(wp.load(f"{url}/new/{name}", storage_options=options), SMALL)
    with refused("replaced"):
        wp.save(f"{url}/new/{name}", SMALL, storage_options=options)
    assert not list(tmp_path.rglob(".weightpack*"))


def test_ftp_and_sftp_with_40_mb_a_dropped_connection_and_a_change(tmp_path, session, pauses):
    url, options, drop_connections = session
    wp.save(tmp_path / "a.npz", LARGE)
    assert_same(wp.load(f"{url}/a.npz", storage_options=options), LARGE)
    archive = wp.open(f"{url}/a.npz", storage_options=options)
    drop_connections()
    np.testing.assert_array_equal(archive["w1"], LARGE["w1"])
    os.utime(tmp_path / "a.npz", (1e9, 1e9))
    with refused("changed while") as caught:
        archive["w2"]
    assert "dummy-secret" not in str(caught.value)


def test_a_run_on_ftp_and_sftp_leaves_nothing_behind(tmp_path, session):
    url, options, _ = session
    run = wp.CheckpointManager(f"{url}/r", keep_last=1, format="directory", storage_options=options)
    run.save(1, SMALL)
    run.save(2, SMALL)
    with refused("overflow"):
        wp.save(
            f"{url}/r/a", wp.edit({"z": np.float32(1e9)}, dtype="float16"), storage_options=options
        )
    assert os.listdir(tmp_path / "r") == ["step-2"]


def test_a_failed_upload_to_memory_leaves_the_earlier_file(tmp_path):
    url = f"memory://{tmp_path.name}/a.npz"
    wp.save(url, SMALL)
    with refused("overflow"):
        wp.save(url, wp.edit(LARGE | {"z": np.float32(1e9)}, dtype="float16"))
    assert_same(wp.load(url), SMALL)


def no_conditions(request, forward):
    return (501, "NotImplemented") if "If-None-Match" in request.headers else forward()


def no_listing(request, forward):
    response = None if "list-type" in request.path else forward()
    return (403, "AccessDenied") if response is None or response.status == 404 else response


@pytest.mark.parametrize("tensors", [SMALL, LARGE], ids=["small", "large"])
def test_s3_without_conditional_put(tmp_path, s3, bucket, tensors):
    wp.save(tmp_path / "in.npz", tensors)
    with s3_with_policy(s3, no_conditions) as options:
        wp.convert(tmp_path / "in.npz", f"{bucket}/a.npz", storage_options=options)
    assert_same(wp.load(f"{bucket}/a.npz", storage_options=s3), tensors)


def test_s3_without_listing(s3, bucket):
    for name in FILES:
        wp.save(f"{bucket}/{name}", SMALL, storage_options=s3)
    wp.CheckpointManager(f"{bucket}/run", storage_options=s3).save(1, SMALL)
    with s3_with_policy(s3, no_listing) as options:
        for name in (*FILES, "a.ckpt.index", "checkpoint", ""):
            assert_same(wp.load(f"{bucket}/{name}", storage_options=options), SMALL)
        with refused("refused"):
            wp.load(f"{bucket}/absent.npz", storage_options=options)
        for folder in (f"{bucket}/run", bucket):
            with refused("refused"):
                wp.CheckpointManager(folder, storage_options=options).latest()


def test_a_listed_file_that_is_withheld_is_not_absent(s3, bucket):
    def withhold(request, forward):
        return (403, "AccessDenied") if request.path.endswith(".npz") else forward()

    wp.save(f"{bucket}/a.npz", SMALL, storage_options=s3)
    with s3_with_policy(s3, withhold) as options, refused("refused"):
        locate(f"{bucket}/a.npz", options).is_file()


@pytest.mark.parametrize("size", [10, 17 << 20])
def test_of_two_writers_of_a_new_object_one_is_told(s3, bucket, size):
    location, together = locate(f"{bucket}/a", s3), threading.Barrier(2, timeout=60)

    def write(letter):
        try:
            with location.commit_file(replace=False) as sink:
                sink.write(letter * size)
                together.wait()
                if letter == b"b":
                    first.result()
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(write, b"a")
        assert (pool.submit(write, b"b").result(), first.result()) == (False, True)
    assert location.open().read(size - 1, 1) == b"a"


def test_a_displaced_writer_of_a_directory_spoils_nothing(s3, bucket):
    with refused("taken over"), locate(bucket, s3).commit_folder(replace=False) as folder:
        wp.save(bucket, SMALL, storage_options=s3, format="directory")
        with (folder / "w.npy").create() as sink:
            sink.write(b"late")
    with refused("already exists"), locate(bucket, s3).commit_folder(replace=False):
        pass
    assert_same(wp.load(bucket, storage_options=s3), SMALL)


FORKS = """
import gc, json, os, sys, threading
import weightpack as wp

archive = wp.open(sys.argv[1], storage_options=json.loads(sys.argv[2]))
expected, stop = archive["w"].tobytes(), threading.Event()

def keep_reading():
    while not stop.is_set():
        assert archive["w"].tobytes() == expected

reader = threading.Thread(target=keep_reading)
reader.start()
for _ in range(2):
    if os.fork() == 0:
        gc.collect()
        sys.exit(archive["w"].tobytes() != expected)  # with every finalizer
    assert os.wait()[1] == 0
assert reader.is_alive()
stop.set()
reader.join()
assert archive["w"].tobytes() == expected
"""


def check_forks(url, options):
    done = python("-W", "ignore", "-c", FORKS, url, json.dumps(options), timeout=50)
    assert done.stderr == ""


forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@forks
def test_a_forked_child_reads_over_http(web):
    check_forks(f"{web.url}/m.npz", {})


@forks
def test_a_forked_child_reads_s3(s3, bucket):
    wp.save(f"{bucket}/m.npz", SMALL, storage_options=s3)
    check_forks(f"{bucket}/m.npz", s3)


@forks
def test_a_forked_child_reads_ftp_and_sftp(tmp_path, session):
    wp.save(tmp_path / "m.npz", SMALL)
    check_forks(f"{session[0]}/m.npz", session[1])
