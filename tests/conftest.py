import compileall
import gc
import os
import sys
from collections import Counter
from importlib.metadata import version

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The tests run side by side on tiny models, so a framework's own threads only get in the way.
for threads in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
    os.environ.setdefault(threads, "1")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # we compile far more than we run
gc.set_threshold(100_000)  # importing and tracing make many objects, and most of them live on
# Keras 2 and tf_keras register their classes under the same names. With both imported, a loaded
# model is a mix of the two, and `load_model` can loop for ever.
if version("keras").startswith("2."):
    sys.modules["tf_keras"] = None
pytest.register_assert_rewrite("helpers")

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# These files start frameworks or servers, and take longer than their number of tests suggests.
FEW_BUT_SLOW = {
    "test_conformance_backends",
    "test_docs",
    "test_keras_fit",
    "test_remote",
    "test_remote_rivals",
    "test_resume",
    "test_torch_distributed",
}


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    """A spare worker uses the core of one that waits for a server or a disk.

    A few chosen tests run in this process, which starts sooner and lets a debugger in.
    """
    cores = yield
    is_chosen = config.option.keyword or any(".py" in path for path in config.args)
    return 0 if is_chosen else cores + 1


def pytest_configure(config):
    """Where Python writes no bytecode, each subprocess would compile the package anew."""
    compileall.compile_dir(config.rootpath / "weightpack", quiet=2)


def pytest_collection_modifyitems(items):
    """Long files go first, so that the workers end together."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.stem not in FEW_BUT_SLOW, -counts[item.path]))


def pytest_collection_finish():
    """Spare the garbage collector from walking the imported frameworks again and again."""
    gc.freeze()


@pytest.fixture(params=["a", "a.npz", "a.h5"], ids=["directory", "npz", "h5"])
def path(request, tmp_path):
    """A free path for each container."""
    return tmp_path / request.param


@pytest.fixture(scope="session")
def s3_options(tmp_path_factory):
    """For one S3 server, which the tests share, since it is slow to start."""
    from servers import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as options:
        yield options


@pytest.fixture(params=[2, 3], ids=["keras2", "keras3"])
def keras(request):
    from helpers import keras_of

    return keras_of(request.param)
