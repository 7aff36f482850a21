"""A second writer runs during each upload of the first. Whoever reports success has its save."""

from contextlib import suppress

import numpy as np
import pytest

import weightpack as wp
from weightpack._storage import leases, locate, upload


@pytest.fixture(params=["memory", "s3"])
def store(request):
    if request.param == "memory":
        return "memory://rivals", {}
    return "s3://bucket/rivals", request.getfixturevalue("s3_options")


@pytest.mark.parametrize(
    ("name", "is_replaced"),
    [("a", False), ("a.npz", False), ("a.npz", True), ("a.ckpt", False), ("a.ckpt", True)],
)
def test_one_of_two_writers_is_told(store, name, is_replaced, monkeypatch):
    root, options = store
    monkeypatch.setattr(leases, "_PATIENCE_SECONDS", 0.2)
    write, succeeded, countdown = upload._Upload.write, [], 0
    commit = upload._Upload.commit

    def save(value):
        with suppress(FileExistsError):
            wp.save(url, {"w": np.full(3, value)}, storage_options=options)
            succeeded.append(value)

    def overtaken(self, *arguments):
        nonlocal countdown
        if not self._path.endswith((".lock", "unfinished")) and (countdown := countdown - 1) == 0:
            save(2)
        return commit(self, *arguments)

    def early(self, data):
        nonlocal countdown
        if (countdown := countdown - 1) == 0:
            save(2)
        write(self, data)

    # Only S3 can make the replacing of a file conditional, so elsewhere the rival comes earlier.
    is_early = is_replaced and name == "a.npz" and not options
    monkeypatch.setattr(upload._Upload, *(("write", early) if is_early else ("commit", overtaken)))
    for moment in (1,) if name == "a.npz" else (1, 2):
        url, countdown = f"{root}/{name}-{is_replaced}-{moment}/{name}", 0
        if is_replaced:
            save(0)
        succeeded, countdown = [], moment
        save(1)
        assert countdown <= 0
        assert succeeded == [wp.load(url, storage_options=options)["w"][0]]


def test_a_lock_lapses(store, monkeypatch):
    url, options = f"{store[0]}/lapsing/a.ckpt", store[1]
    with pytest.raises(FileExistsError, match="taken over"), locate(url, options).exclusive():
        monkeypatch.setattr(leases, "_LAPSE_SECONDS", -1)
        wp.save(url, {"w": np.ones(2)}, storage_options=options)
    assert wp.verify(url, storage_options=options).ok
