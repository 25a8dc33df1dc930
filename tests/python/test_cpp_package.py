"""The C++ library, installed and used as a CMake package."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import needs
from processes import run
from shardwise.checkpoints.folder import ModelFolder
from shardwise.loading import shard

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    if not ((ROOT / "build/dev/libshardwise.so").exists() and shutil.which("cmake")):
        needs.skip("library", "the library is not built in build/dev; run `make test`")
    prefix, build = tmp_path_factory.mktemp("installed"), tmp_path_factory.mktemp("example")
    for arguments in [
        ["--install", ROOT / "build/dev", "--prefix", prefix, "--component", "library"],
        ["-S", ROOT / "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", build],
    ]:
        result = run(["cmake", *arguments])
        assert result.returncode == 0, result.stdout + result.stderr
    return build / "generate"


def test_the_library_configures_on_the_first_run(tmp_path):
    """With CMake's own generator and no settings, so with CUDA wherever nvcc is found."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which("cmake", path=path):
        needs.skip("library", "CMake is not installed")
    result = run(["cmake", "-S", ROOT, "-B", tmp_path], PATH=path, CUDAARCHS=None)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("split", ["D", "D,D,D", "D,D/D,D"])
def test_the_example_generates_from_a_sharded_folder(example, device, reference, tmp_path, split):
    theirs = reference("llama")
    shard(ModelFolder(theirs.folder), tmp_path, 2, None)
    result = run([example, tmp_path, split.replace("D", device), *theirs.prompt(9)])
    assert list(map(int, result.stdout.split())) == theirs.generate(theirs.prompt(9), max_new_tokens=16), result.stderr

    assert "131" in run([example, tmp_path, device, 131]).stderr
    assert "3 devices cannot form pp=2" in run([example, tmp_path, f"{device},{device}/{device}", 5]).stderr
    refused = run([example, theirs.folder, device, 5])
    assert refused.returncode == 1
    assert "shardwise.json" in refused.stderr
