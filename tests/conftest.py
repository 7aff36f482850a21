import gc
import os
import sys
from importlib.metadata import version

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The tests run side by side on tiny models, so a framework's own threads only get in the way.
for threads in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
    os.environ.setdefault(threads, "1")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false")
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


def pytest_xdist_auto_num_workers(config):
    """A few chosen tests run in this process, which starts sooner and lets a debugger in."""
    is_chosen = config.option.keyword or any(".py" in path for path in config.args)
    return 0 if is_chosen else None


def pytest_collection_finish():
    """Spare the garbage collector from walking the imported frameworks again and again."""
    gc.freeze()


@pytest.fixture(params=["a", "a.npz", "a.h5"], ids=["directory", "npz", "h5"])
def path(request, tmp_path):
    """A free path for each container."""
    return tmp_path / request.param


@pytest.fixture(params=[2, 3], ids=["keras2", "keras3"])
def keras(request):
    from helpers import keras_of

    return keras_of(request.param)
