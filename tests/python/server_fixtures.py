"""A plugin for the server's tests. conftest.py would make every test need the server's packages."""

import pytest

from servers import save_tiny, serving


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny.folder) as client:
        yield client
