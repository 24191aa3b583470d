import os
import sys

import pytest
from hypothesis import HealthCheck, settings

import keras_sharedfeed as sf

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def index_cache(tmp_path_factory):
    os.environ["SHAREDFEED_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def dataset():
    """Makes datasets, and closes them after the test."""
    made = []

    def make(*args, **kwargs):
        made.append(sf.SharedQueueDataset(*args, **kwargs))
        return made[-1]

    yield make
    for one in made:
        one.close()


@pytest.fixture(autouse=True)
def forget_the_keras_seed():
    yield
    if "keras" in sys.modules:
        sys.modules["keras"].backend.clear_session(free_memory=False)


@pytest.fixture
def nvml(monkeypatch):
    """A fake NVML with one GPU, which is busy 30% of the time."""
    from fake_nvml import FakeNvml

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return FakeNvml(monkeypatch)
