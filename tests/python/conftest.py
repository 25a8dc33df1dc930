import copy
import functools
import gc
import os

import pytest
import torch

import needs
import shardwise
from reference import Reference
from shardwise import _core
from shardwise.compat.runner import Runner
from towers import build_wrapper

NO_GPU = _core.count_gpus().problem
GPUS = _core.count_gpus().count

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Or each process that imports NumPy starts threads, which spin.


def pytest_collection_finish():
    """Spares every later collection of garbage the objects of PyTorch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Ranks can share this one device, so that a single GPU tests any rank count."""
    if request.param == "cuda" and NO_GPU:
        needs.skip("gpu", NO_GPU)
    return {"cpu": "cpu", "cuda": "cuda:0"}[request.param]


@pytest.fixture(params=["cuda"])
def gpu():
    if NO_GPU:
        needs.skip("gpu", NO_GPU)
    return "cuda:0"


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Makes each named case once."""
    return functools.cache(lambda case: Reference.of_case(case, tmp_path_factory.mktemp(case)))


@pytest.fixture(scope="session")
def wrapper(tmp_path_factory):
    """Makes each model with a vision tower once."""
    return functools.cache(lambda name: Reference.saved(build_wrapper(name), tmp_path_factory.mktemp(name)))


@pytest.fixture
def passes(monkeypatch):
    """Collects the forward passes that Python drives. The engine's own loop makes none."""
    calls, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs))
    return calls


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def wrap(device, monkeypatch):
    """init_inference on the test's device, by default with kernel injection on two ranks. A reference is copied."""
    if device == "cpu":
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    engines = []

    def wrap_model(source, tp=2, **options):
        model = copy.deepcopy(source.model) if isinstance(source, Reference) else source
        options = {"tensor_parallel": {"tp_size": tp}, "replace_with_kernel_inject": True, "timeout": 60, **options}
        engines.append(shardwise.init_inference(model, **options))
        return engines[-1]

    yield wrap_model
    for engine in engines:
        engine.destroy()


@pytest.fixture
def load(device):
    """shardwise.load on the test's device. Ranks take several GPUs in turn. Models are closed when the test ends."""
    models = []

    def load_model(source, **options):
        tp, pp = options.get("tp", 1), options.get("pp", 1)
        ranks = tp * pp if isinstance(tp, int) and isinstance(pp, int) and min(tp, pp) > 0 else 1
        spreads = device != "cpu" and GPUS > 1 and ranks > 1
        place = [f"cuda:{rank % GPUS}" for rank in range(ranks)] if spreads else device
        options = {"device": place, "threads": 2, "timeout": 60, **options}
        models.append(shardwise.load(getattr(source, "folder", source), **options))
        return models[-1]

    yield load_model
    for model in models:
        model.close()
