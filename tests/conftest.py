import functools
import gc
import os

import pytest
from hypothesis import settings

from tests import grids, pictures, simulated_cuda, tiny

# Tiny models gain nothing from threads, and parallel test workers would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")

# Here, because no other file of the tests has imported torch yet.
if card := os.environ.get("SIMULATED_CARD"):
    simulated_cuda.install(card)


def pytest_collection_modifyitems(config, items):
    left_out = grids.left_out(items)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBTOOLKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _quick_collections():
    """Freeing a model runs the collector, which would otherwise walk every imported library each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(family, **config)` gives the folder of a tiny random model, built once."""
    built = {}

    def folder(family="llama", **overrides):
        key = repr((family, sorted(overrides.items())))
        if key not in built:
            built[key] = tiny.build_model(tmp_path_factory.mktemp(family), family, **overrides)
        return built[key]

    return folder


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """`seeing_model(family)` gives the folder of a tiny random multimodal model with its processor, built once."""
    return functools.cache(lambda family="idefics3": pictures.build_model(tmp_path_factory.mktemp(family), family))
