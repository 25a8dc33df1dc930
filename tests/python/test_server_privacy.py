"""What one client of the server can learn about another."""

import contextlib
import http.client
import itertools
import json

import pytest

from servers import JSON, serving

pytest_plugins = ["server_fixtures"]

LABELS = ["cache_salt", "prompt_cache_key", "user", "safety_identifier"]
SECRET = "The code is 73, so keep it to yourself. " * 2
ROUTES = {"completions": {"prompt": SECRET}, "chat/completions": {"messages": [{"role": "user", "content": SECRET}]}}


def finds_prefix(server, route, fields=None, headers=None, address="127.0.0.1"):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120, source_address=(address, 0))
    with contextlib.closing(connection):
        body = json.dumps(ROUTES[route] | {"max_tokens": 1} | (fields or {}))
        connection.request("POST", f"/v1/{route}", body, JSON | (headers or {}))
        return json.load(connection.getresponse())["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def bearer(token):
    return {"authorization": f"Bearer {token}"}


@pytest.mark.parametrize("route", ROUTES)
def test_a_prefix_is_reused_only_by_the_same_client_under_the_same_labels(server, route):
    clients = [{}, {"headers": bearer("a")}, {"headers": bearer("b")}, {"address": "127.0.0.2"}]
    clients += [{"fields": {label: value}} for label, value in itertools.product(LABELS, ["a", "b", "", "null"])]
    clients += [{"fields": dict(zip(LABELS[1:3], pair, strict=True))} for pair in [("ab", "c"), ("a", "bc")]]
    assert not any(finds_prefix(server, route, **client) for client in clients)
    assert all(finds_prefix(server, route, **client) for client in clients)


def test_no_header_changes_a_clients_address(server):
    fields = {"cache_salt": "headers"}
    claims = {"x-forwarded-for": "127.0.0.2", "x-real-ip": "127.0.0.2", "forwarded": "for=127.0.0.2"}
    assert not finds_prefix(server, "completions", fields, address="127.0.0.2")
    assert not finds_prefix(server, "completions", fields, claims)
    assert finds_prefix(server, "completions", fields)


def test_scoring_a_prompt_leaves_no_prefix_for_others(server):
    scoring = {"cache_salt": "scoring", "echo": True, "logprobs": 1, "max_tokens": 0}
    finds_prefix(server, "completions", scoring, bearer("a"))
    assert not finds_prefix(server, "completions", {"cache_salt": "scoring"}, bearer("b"))


def test_a_sharing_server_parts_requests_only_by_salt(tiny):
    with serving(tiny.folder, share_prefixes=True) as server:
        assert not finds_prefix(server, "completions", headers=bearer("a"))
        assert finds_prefix(server, "completions", dict.fromkeys(LABELS[1:], "x"), bearer("b"), "127.0.0.2")
        assert not finds_prefix(server, "completions", {"cache_salt": "x"})


def test_each_key_has_its_own_prefixes_and_only_the_first_reads_the_metrics(tiny):
    with serving(tiny.folder, keys=["first", "second"]) as server:
        keys = ["first", "second", "second"]
        assert [finds_prefix(server, "completions", headers=bearer(key)) for key in keys] == [False, False, True]
        statuses = [server.ask("GET", "/metrics", None, bearer(key))[0].status for key in ("first", "second", "third")]
        assert statuses == [200, 403, 401]
