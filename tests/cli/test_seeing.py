"""ls, show, convert's last line and notebook tables, as a user sees them."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from html.parser import HTMLParser

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from helpers import ML_DTYPES, NUMPY_DTYPES, RUN, command, damage, random, refused, strings
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from rich.cells import cell_len
from safetensors import safe_open

import weightpack as wp
from weightpack._cli import fitting, slices, tree
from weightpack._cli.main import weightpack as group
from weightpack._formats import excerpts
from weightpack._opening import contents_of


def piped(*arguments):
    done = CliRunner().invoke(group, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output.splitlines()


def squeezed(lines):
    return [" ".join(line.strip("│├└─ ").split()) for line in lines]


def on_terminal(*arguments, columns=80, **env):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    env = os.environ | {"COLUMNS": "", "PYTHONIOENCODING": "utf-8"} | env
    line = [sys.executable, "-m", "weightpack", *map(str, arguments)]
    shown = b""
    with subprocess.Popen(line, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        with suppress(OSError):  # how Linux tells that the other end is closed
            while data := os.read(ours, 1 << 16):
                shown += data
    os.close(ours)
    assert process.returncode == 0, shown
    return shown.decode().splitlines()


def gpt2(style):
    """Its names and proportions, with Adam."""
    block = {"ln_1": (4,), "attn/c_attn": (4, 12), "attn/c_proj": (4, 4), "ln_2": (4,)}
    block |= {"mlp/c_fc": (4, 16), "mlp/c_proj": (16, 4)}
    layers = {f"h{n}/{name}": shape for n in range(12) for name, shape in block.items()}
    tensors = {}
    for count, (layer, shape) in enumerate((layers | {"ln_f": (4,)}).items()):
        if style == "keras":
            layer = f"{'dense' if shape[1:] else 'layer_normalization'}_{count}"
        tensors |= {f"model/{layer}/w": random(*shape), f"model/{layer}/b": random(shape[-1])}
    tensors |= {"model/wte": random(50, 4), "model/wpe": random(9, 4)}
    if style == "torch":
        return {name.replace("/h", "/h/").replace("/", "."): a for name, a in tensors.items()}
    endings = ["", "/Adam", "/Adam_1"]
    if style == "objects":
        slots = ["", "/.OPTIMIZER_SLOT/optimizer/m", "/.OPTIMIZER_SLOT/optimizer/v"]
        endings = [f"{slot}/.ATTRIBUTES/VARIABLE_VALUE" for slot in slots]
    return {name + ending: array for name, array in tensors.items() for ending in endings}


@pytest.fixture
def saved(tmp_path):
    def save(tensors, name="a.npz", **options):
        wp.save(tmp_path / name, tensors, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize("style", ["tf1", "keras", "objects", "torch"])
def test_gpt2_with_adam_fits_a_screen(saved, style):
    lines = on_terminal("ls", saved(gpt2(style)), "--tree")
    assert len(lines) <= 50 and max(map(cell_len, lines)) <= 80
    assert "×12)" in "".join(lines)  # noqa: RUF001
    assert lines[1].split()[:2] == ["model", "3,172"]


def test_only_blocks_that_are_alike_are_folded(saved):
    tensors = {f"h{n}/w": random(2, 3) for n in range(12)}
    tensors |= {"h3/w": random(3, 2), "h7/w": random(2, 3).astype("f2"), "h11/w/Adam": random(2, 3)}
    assert squeezed(piped("ls", saved(tensors), "--tree"))[1:6] == [
        "h0 … h2, h4 … h6, h8 … h10 (×9) 54 216 B",  # noqa: RUF001
        "w float32 (2, 3) 54 216 B",
        "h3/w float32 (3, 2) 6 24 B",
        "h7/w float16 (2, 3) 6 12 B",
        "h11/w float32 (2, 3) 6 48 B +m",
    ]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.text("ab1_/.:0\n", min_size=1, max_size=7), st.integers(1, 2), min_size=1)
)
def test_the_top_of_a_tree_accounts_for_every_tensor(sizes):
    contents = contents_of({name: np.zeros(size) for name, size in sizes.items()})
    for rows in (tree.rows(contents, 1), [row for row in tree.rows(contents, None) if row.is_leaf]):
        assert sorted(name for row in rows for name in row.tensors + row.folded) == sorted(sizes)


def test_depth_and_selection(saved):
    path = saved(gpt2("tf1"))
    shown = "\n".join(piped("ls", path, "--depth", 2))
    assert "h11" in shown and "attn" not in shown
    flags = ["--include", "model/h1/*", "--exclude", "*/b", "--no-optimizer", "--json"]
    names = [tensor["name"] for tensor in json.loads(piped("ls", path, *flags)[0])["tensors"]]
    assert names == [name for name in gpt2("tf1") if "/h1/" in name and name.endswith("/w")]


def test_a_tree_pools_statistics(saved):
    a, b = random(5), random(5, seed=1) + 3
    path = saved({"n/a": a, "n/b": b, "n/b/Adam": np.full(5, np.nan, "f4")})
    both = np.concatenate([a, b]).astype(float)
    expected = [f"{f(both):.4g}" for f in (np.min, np.max, np.mean, np.std)]
    assert piped("ls", path, "--tree", "--stats")[1].split()[4:9] == [*expected, "5"]


@pytest.mark.parametrize("columns", [30, 80])
def test_a_terminal_is_fitted_and_never_obeys_a_name(saved, columns):
    names = [f"{'shared_scope/' * 6}{word}/{'重み/' * 20}kernel" for word in ("left", "right")]
    path = saved(dict.fromkeys([*names, "\x1b[2J[bold]x"], 1), metadata={"a\x07": "\x1b[31m" * 99})
    for flags in ([], ["--tree"], ["--stats"]):
        lines = on_terminal("ls", path, *flags, columns=columns)
        assert max(map(cell_len, lines)) <= columns and all(map(str.isprintable, lines))
        assert all(word in "".join(lines) for word in ("left", "right", "[bold]", r"a\x07: "))


@settings(derandomize=True)
@given(st.sets(st.lists(st.sampled_from(["scope/", "other/", ".../", "重", ":0"])).map("".join)))
def test_shortened_names_stay_distinct(names):
    assert len(set(fitting.shortened(sorted(names), 12))) == len(names)


def test_metadata_and_metrics_are_shown_but_not_piped(tmp_path):
    run = wp.CheckpointManager(tmp_path)
    for step in (1, 2):
        run.save(step, {"w": random(2)}, metrics={"loss": 1 / step}, config={"lr": 0.25})
    expected = {"metrics at step 1: loss=1", "metrics at step 2: loss=0.5", "config: lr=0.25"}
    assert expected <= set(on_terminal("ls", tmp_path))
    assert command("ls", tmp_path).stdout.endswith("The run has 2 steps: 1, 2\n")


def test_show_takes_a_slice_either_way_and_names_with_brackets(saved):
    path = saved({"w": np.arange(12).reshape(3, 4), "w[0]": np.array([7, 8]), "v:0": np.array([5])})
    assert piped("show", path, "w[1, :2]") == piped("show", path, "w", "[1, :2]")
    assert piped("show", path, "w", "[::-1, -1]")[1] == "[11  7  3]"
    assert piped("show", path, "w[0]")[1] == "[7 8]"
    assert piped("show", path, "w[0][1]")[1] == "8"
    assert piped("show", path, "v")[1] == "[5]"


@pytest.mark.parametrize(
    "cut", ["[3]", "[0,0,0]", "[::0]", "[1+1]", "[exit()]", "[...,...]", "[,]"]
)
def test_a_bad_slice_is_refused(saved, cut):
    with refused("tensor 'w'"):
        piped("show", saved({"w": random(3, 4)}), "w", cut)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data(), hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6))
def test_slices_are_numpys(data, shape):
    def spelled(term):
        if not isinstance(term, slice):
            return "..." if term is ... else str(term)
        return ":".join("" if n is None else str(n) for n in (term.start, term.stop, term.step))

    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    index = np.index_exp[data.draw(hnp.basic_indices(shape))]
    axes, found_shape = slices.parse(f"[{', '.join(map(spelled, index))}]", shape, "w")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(excerpts, "CHUNK_BYTES", 40)
        found = excerpts.excerpt(
            contents_of({"w": array}).tensors["w"], [*map(sorted, axes)]
        ).read()
    assert found_shape == array[index].shape
    assert found.ravel().tolist() == sorted(array[index].ravel().tolist())


@pytest.mark.parametrize("name", ["a", "a.npz", "a.h5", "a.safetensors", "a.ckpt"])
def test_a_slice_of_a_large_tensor_is_right_and_damage_is_told(saved, name):
    array = np.arange(900_000, dtype="i4").reshape(900, 1000)
    path = saved({"w": array}, name)
    assert piped("show", path, "w[-1, -2:]")[1] == "[899998 899999]"
    assert piped("show", path, "w[::-1]")[1:8] == str(array[::-1]).splitlines()
    damage(path.parent if name == "a.ckpt" else path, array[0])
    for shown in ("w", "w[0, :2]", "w[-1, -1]"):
        with refused("checksum"):
            piped("show", path, shown)


def test_show_prints_every_dtype(saved):
    types = NUMPY_DTYPES + ML_DTYPES
    path = saved({f"{t}{shape}": np.ones(shape, t) for t in types for shape in [(), (2,), (0, 3)]})
    for dtype in types:
        for shape in ("()", "(2,)"):
            assert ("True" if dtype.kind == "b" else "1") in piped("show", path, f"{dtype}{shape}")[
                1
            ]
        assert piped("show", path, f"{dtype}(0, 3)")[1] == "[]"
    words = {"s": strings("é".encode(), b"\xff", b"\x1b[0m\n"), "one": b"x" * 999}
    path = saved(words | {"n": np.array([np.nan, 1.5, np.inf], ml_dtypes.bfloat16)})
    assert piped("show", path, "s")[1] == r"['é' b'\xff' '\x1b[0m\n']"
    assert piped("show", path, "one")[1].endswith("... (999 bytes)")
    assert piped("show", path, "one", "--all")[1] == repr("x" * 999)
    assert piped("show", path, "n")[2].endswith("mean 1.5, std 0, 1 NaN, 1 inf")


def test_a_mistyped_name_gets_a_suggestion(saved):
    path = saved(dict.fromkeys([*(f"layer_{n}/bias" for n in range(2100)), "head/kernel"], 1))
    with refused("Did you mean 'head/kernel'"):
        piped("show", path, "head/kernal[0]")


def test_a_histogram_is_for_terminals(saved):
    path = saved({"w": np.array([0, 1, 1, 2, 2, 2, 2]), "far": np.array([-1e308, 1e308, np.nan])})
    assert on_terminal("show", path, "w")[-3:] == [
        f"{value}  {count}  {'█' * 10 * count}" for value, count in enumerate([1, 2, 4])
    ]
    assert "".join(on_terminal("show", path, "far", PYTHONIOENCODING="ascii")).count("#") == 80
    assert "█" not in command("show", path, "w").stdout


@pytest.mark.parametrize("name", ["b", "b.npz", "b.h5", "b.safetensors"])
def test_convert_adds_metadata(saved, tmp_path, name):
    source = saved({"w": random(2)}, metadata={"kept": 1, "lr": 1})
    piped("convert", source, tmp_path / name, "--metadata", "lr=0.1", "--metadata", "note=a=é")
    with wp.open(tmp_path / name) as archive:
        assert archive.metadata == {"kept": 1, "lr": "0.1", "note": "a=é"}
    if name == "b.safetensors":
        assert safe_open(tmp_path / name, "np").metadata()["note"] == "a=é"


def test_a_checkpoint_holds_metadata(tmp_path):
    wp.convert(RUN, tmp_path / "a.ckpt", metadata={"note": 1})
    with wp.open(tmp_path / "a.ckpt") as archive:
        assert archive.metadata == {"note": 1}
    assert wp.diff(RUN, tmp_path / "a.ckpt").equal


def test_convert_says_what_it_wrote_on_a_terminal_only(tmp_path):
    lines = on_terminal("convert", RUN, tmp_path / "a.npz", "--no-optimizer")
    assert lines == [f"Wrote 4 tensors, 232 B, to {tmp_path / 'a.npz'}"]
    done = command("convert", RUN, tmp_path / "b.npz")
    assert done.stdout + done.stderr == ""


@pytest.mark.parametrize("name", ["a.weights.h5", "a.Weights.H5"])
def test_a_name_that_promises_keras_is_refused(tmp_path, name):
    with pytest.raises(wp.UsageError, match="save_weights"):
        wp.convert(RUN, tmp_path / name)
    assert not (tmp_path / name).exists()


def test_notebook_tables_are_escaped_bounded_and_read_no_data(saved):
    names = ['<img src=x onerror="1">&amp;', *map(str, range(500))]
    path = saved(dict.fromkeys(names, 1) | {names[0]: random(9)})
    damage(path, random(9))
    with wp.open(path) as archive:
        for shown in (archive, wp.Report(missing=names)):
            tags, texts, parser = [], [], HTMLParser()
            parser.handle_starttag = lambda tag, _, tags=tags: tags.append(tag)
            parser.handle_data = texts.append
            parser.feed(shown._repr_html_())
            assert names[0] in texts and "... and 401 more" in texts
            assert "img" not in tags and tags.count("tr") == 102
