"""A plugin for the tests of the Responses and Messages routes."""

import pytest

import scripted
from dialects import SCRIPTS, STYLE
from servers import serving


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted"), STYLE, SCRIPTS)


@pytest.fixture(scope="module")
def agent_server(agent_folder):
    with serving(agent_folder) as server:
        yield server


@pytest.fixture
def prompts(agent_server, monkeypatch):
    """The text of each prompt that the server has made during the test."""
    made, tokenizer = [], type(agent_server.served.tokenizer)
    encode = tokenizer.encode_chat

    def record(*arguments, **options):
        ids = encode(*arguments, **options)
        made.append(b"".join(agent_server.served.token_names[token] for token in ids).decode())
        return ids

    monkeypatch.setattr(tokenizer, "encode_chat", record)
    return made
