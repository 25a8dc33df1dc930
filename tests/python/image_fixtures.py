"""Fixtures for the tests of images."""

import functools

import pytest
import torch

from cases import fields_of
from image_models import SEEING, Seeing
from shardwise.vision.tower import Tower


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Makes each model once."""

    @functools.cache
    def build(name):
        model_type, case, changes, tower = SEEING[name]
        text_type, text = fields_of(case)
        return Seeing.built(
            tmp_path_factory.mktemp(name), model_type, text | changes | {"model_type": text_type}, tower
        )

    return build


@pytest.fixture
def exact_convolutions(monkeypatch):
    """On a GPU, PyTorch would round a float32 tower's patches to TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def tower_runs(monkeypatch):
    """Collects the names of the images that any tower runs on."""
    names, run = [], Tower.__call__
    monkeypatch.setattr(Tower, "__call__", lambda tower, name, inputs: names.append(name) or run(tower, name, inputs))
    return names
