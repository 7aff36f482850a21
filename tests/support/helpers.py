import os
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from fastcrc import crc32
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import weightpack as wp

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
RUN = ROOT / "fixtures" / "run"
CONTAINERS = ["a", "a.npz", "a.h5"]

_NUMPY = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
NUMPY_DTYPES = [np.dtype(name) for name in (*_NUMPY.split(), "complex64", "complex128")]
_ML = "bfloat16 float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz"
ML_DTYPES = [
    np.dtype(getattr(ml_dtypes, name))
    for name in (*_ML.split(), "int4", "uint4", "int2", "uint2", "float4_e2m1fn")
    if hasattr(ml_dtypes, name)
]


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def strings(*items):
    return np.array(items, object)


@st.composite
def arrays(draw, dtypes=NUMPY_DTYPES):
    """Any bits at all, so NaNs with payloads too."""
    dtype = draw(st.sampled_from([*dtypes, np.dtype(object)]))
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
    if dtype.kind == "O":
        items = draw(st.lists(st.binary(max_size=200), min_size=64, max_size=64))
        return strings(*items)[: int(np.prod(shape))].reshape(shape)
    if dtype.kind == "b":
        return draw(hnp.arrays(bool, shape))
    size = int(np.prod(shape)) * dtype.itemsize
    return np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)


def fingerprint(tensors):
    arrays = {
        name: np.asarray(value, object if isinstance(value, bytes) else None)
        for name, value in tensors.items()
    }
    return {
        name: (a.dtype.name, a.shape, a.ravel().tolist() if a.dtype.kind == "O" else a.tobytes())
        for name, a in arrays.items()
    }


def assert_same(found, expected):
    assert fingerprint(found) == fingerprint(expected)


def roles(source):
    with wp.open(source) as archive:
        return {name: (i.role, i.variable, i.slot) for name, i in archive.info.items()}


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*"))
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in files}


def refused(match):
    return pytest.raises(wp.WeightpackError, match=match)


def warns(match):
    return pytest.warns(wp.WeightpackWarning, match=match)


def python(*arguments, check=True, **options):
    env = options.get("env", {})
    folders = [env.get("PYTHONPATH"), str(SUPPORT), os.environ.get("PYTHONPATH")]
    options["env"] = os.environ | env | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def command(*arguments, status=0, **options):
    done = python("-m", "weightpack", *arguments, check=False, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def flip(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 0x10
    Path(path).write_bytes(data)


def damage(path, array):
    """Flip a bit of this array, wherever it is in a file or a folder."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    file = next(file for file in files if array.tobytes() in file.read_bytes())
    flip(file, file.read_bytes().index(array.tobytes()) + 1)


def masked(data):
    """The checksum as TensorFlow stores it."""
    crc = crc32.iscsi(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32


def keras_of(generation):
    for name in ("keras", "tf_keras"):
        if find_spec(name) and version(name).startswith(f"{generation}."):
            return import_module(name)
    return pytest.skip(f"Keras {generation} is not installed")


@contextmanager
def session():
    import tensorflow.compat.v1 as tf1

    with tf1.Graph().as_default(), tf1.Session() as live:
        yield live


def tf_write(prefix, tensors):
    import tensorflow as tf

    values = [
        tf.constant(v, tf.string if np.asarray(v).dtype.kind == "O" else None, np.shape(v))
        for v in tensors.values()
    ]
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    names, whole = list(tensors), [""] * len(tensors)
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=whole, tensors=values
    )
    return prefix


def tf_read(path):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(path))
    prefix = tf.train.latest_checkpoint(str(path)) or str(path)
    kinds = reader.get_variable_to_dtype_map()
    with session() as live:
        values = tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=list(kinds),
            shape_and_slices=[""] * len(kinds),
            dtypes=list(kinds.values()),
        )
        return dict(zip(kinds, live.run(values), strict=True))
