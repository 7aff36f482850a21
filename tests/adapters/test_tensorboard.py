"""What we write, as TensorBoard's own server and reader see it."""

import io
import json
import re
import subprocess
import sys
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np
import pytest
from helpers import command, random, refused, snapshot, warns
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import weightpack as wp
from weightpack.tensorboard import projector, summaries

WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = None
from tensorboard.main import run_main
run_main()
"""


def labels_in(folder):
    return next(folder.glob("*.labels.tsv")).read_bytes().decode()


def test_the_server_gives_points_labels_and_thumbnails(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    wp.save(tmp_path / "m.npz", {"net/table": random(4, 3)})
    np.save(tmp_path / "pictures.npy", np.arange(4, dtype=np.uint8).repeat(36).reshape(4, 6, 6))
    command(
        "projector",
        tmp_path / "m.npz",
        "net/table",
        tmp_path,
        "--images",
        tmp_path / "pictures.npy",
    )
    projector(np.zeros((9, 2)), tmp_path, name="net__table")
    projector(random(4, 2), tmp_path, name="net__table", labels={"word": ["a\tb", "", "x\ny", 4]})
    arguments = ["--logdir", tmp_path, "--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    with subprocess.Popen(
        [sys.executable, "-c", WITHOUT_TENSORFLOW, *arguments], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+", line)))

            def get(route, **query):
                return urlopen(
                    f"{url}data/plugin/projector/{route}?{urlencode({'run': '.', **query})}"
                ).read()

            assert [e["tensorShape"] for e in json.loads(get("info"))["embeddings"]] == [
                [4, 3],
                [4, 2],
            ]
            assert get("tensor", name="net/table") == random(4, 3).tobytes()
            assert get("metadata", name="net__table").decode().split() == [
                r"a\tb",
                "(blank)",
                r"x\ny",
                "4",
            ]
            sheet = np.array(Image.open(io.BytesIO(get("sprite_image", name="net/table"))))
            assert sheet[::6, ::6].tolist() == [[0, 1], [2, 3]]
        finally:
            server.kill()
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", 'x, y\n"\nz\n', 'x, y\n"\nz\n'),
        ("a.txt", "\ufeffx\r\n\r\ny\r\nz\r\n\r\n", "x\ny\nz\n"),
        ("a.txt", "x\n\nz\n\n", "x\n(blank)\nz\n"),
        ("a.csv", "w,n,\nx,1,\ny,2,\nz,3,\n", "w\tn\nx\t1\ny\t2\nz\t3\n"),
        ("a.csv", "Label\nx\ny\nz", "x\ny\nz\n"),
        (
            "a.CSV",
            'w,n\r\n"x,1",1\r\n"y\r\n2",2\r\nz,\r\n,\r\n',
            "w\tn\nx,1\t1\ny\\n2\t2\nz\t(blank)\n",
        ),
        ("a.csv", "w;n\nx;1,5\ny;2\nz;3\n", "w\tn\nx\t1,5\ny\t2\nz\t3\n"),
        ("a.tsv", "w,n\nx,1\ny,2\nz,3\n", "w\tn\nx\t1\ny\t2\nz\t3\n"),
        ("a.tsv", '"w";"n"\nx;1,5\ny;2\nz;3\n', "w\tn\nx\t1,5\ny\t2\nz\t3\n"),
        ("a.tsv", "x, a\ny, b\nz, c\n", "x, a\ny, b\nz, c\n"),
        ("a.tsv", 'x\n"y\tb"\nz\n', "x\ny\\tb\nz\n"),
        ("a.tsv", 'w\tn\n"x\ta"\t1\ny\t2\nz\t3\n', "w\tn\nx\\ta\t1\ny\t2\nz\t3\n"),
        ("a.tsv", 'w\tn\n"\t1\ny\t2\nz\t3\n', 'w\tn\n"\t1\ny\t2\nz\t3\n'),
    ],
)
def test_label_files_as_people_save_them(tmp_path, name, text, expected):
    (tmp_path / name).write_bytes(text.encode())
    projector(random(3, 2), tmp_path / "log", labels=tmp_path / name)
    assert labels_in(tmp_path / "log") == expected


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"x\ny\nz\nextra\n", "expected 3 rows.*found 4"),
        (b"x,1\ny,2\nz,3\n", "a header row and 3 rows"),
        (b"x\ny,2\nz\n", "expected 1 columns"),
        ("x\ny\nz\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_doubtful_label_file_is_refused(tmp_path, data, problem):
    (tmp_path / "a.csv").write_bytes(data)
    with refused(problem):
        projector(random(3, 2), tmp_path / "log", labels=tmp_path / "a.csv")
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"labels": ["a"]}, "3 labels.*found 1"),
        ({"images": np.zeros((2, 4, 4))}, "3 images.*found 2"),
    ],
)
def test_counts_are_checked_before_writing(tmp_path, options, problem):
    with refused(problem):
        projector(random(3, 2), tmp_path, **options)
    assert snapshot(tmp_path) == {}


@pytest.mark.parametrize(
    ("count", "shape", "columns", "side"),
    [(65, (8, 8), 9, 8), (5, (70, 100, 3), 3, 100), (1000, (512, 512), 32, 256)],
)
def test_square_cells_on_a_square_sheet(tmp_path, count, shape, columns, side):
    shades = (np.arange(count) % 250 + 1).astype(np.uint8)
    projector(
        random(count, 2), tmp_path, images=[np.broadcast_to(shade, shape) for shade in shades]
    )
    sheet = Image.open(next(tmp_path.glob("*.png")))
    assert sheet.size == (columns * side,) * 2
    centres = np.array(sheet.convert("L"))[side // 2 :: side, side // 2 :: side]
    np.testing.assert_array_equal(centres.ravel()[:count], shades)


def test_summaries_of_a_run(tmp_path):
    run = wp.CheckpointManager(tmp_path / "run")
    for step in (2, 10):
        bad = np.float32([1, np.nan if step == 10 else 1])
        run.save(step, {"w": random(999, seed=step), "w/Adam": random(999), "b": bad})
    for _ in range(2):
        with warns("Step 10 is the first with NaN.*'b'"):
            assert summaries(tmp_path / "run", tmp_path / "log") == [2, 10]
    events = EventAccumulator(str(tmp_path / "log"), {"histograms": 0}).Reload()
    assert sorted(events.Tags()["histograms"]) == ["b/histogram", "w/histogram"]
    means = {event.step: event.value for event in events.Scalars("w/mean")}
    assert means == pytest.approx({s: random(999, seed=s).mean() for s in (2, 10)}, abs=1e-6)
    _, last = events.Histograms("w/histogram")
    assert last.histogram_value.bucket == np.histogram(random(999, seed=10), 30)[0].tolist()


def test_a_running_tensorboard_sees_a_new_step_after_a_prune(tmp_path):
    run = wp.CheckpointManager(tmp_path / "run", keep_last=2)
    (tmp_path / "log").mkdir()
    events = EventAccumulator(str(tmp_path / "log"))
    for step in range(1, 5):
        run.save(step, {"w": random(3, seed=step)})
        summaries(tmp_path / "run", tmp_path / "log")
        assert events.Reload().Scalars("w/mean")[-1].step == step
    assert len(list((tmp_path / "log").iterdir())) == 1
