"""Who may use the server, and whose requests may share cached prefixes."""

import hashlib
import hmac
import json
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import Scope

from shardwise.server.errors import ApiError
from shardwise.server.schema import Body

Identity = tuple[str, ...]  # What the connection and the headers tell of a client.


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not even give away the key's."""
    return hashlib.sha256(key.encode()).digest()


def _credentials(scope: Scope) -> tuple[str, str, str]:
    """The scheme and the token of `Authorization`, and the key that Anthropic's clients send."""
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return scheme.lower(), token.strip(), headers.get("x-api-key", "")


class Access:
    def __init__(self, keys: Sequence[str] = (), *, share_prefixes: bool = False, origins: Sequence[str] = ()) -> None:
        """`origins` are those of the web pages that a browser may let use the server."""
        self.origins = origins
        self._keys = [_digest(key) for key in keys]
        self._share_prefixes = share_prefixes

    def check_key(self, scope: Scope, route: str) -> None:
        if not self._keys or route == "/health":
            return
        scheme, token, plain_key = _credentials(scope)
        bearer, plain = _digest(token if scheme == "bearer" else ""), _digest(plain_key)
        matches = [hmac.compare_digest(bearer, key) | hmac.compare_digest(plain, key) for key in self._keys]
        if not any(matches):
            message = "the API key is wrong or missing; send the header Authorization: Bearer KEY, or x-api-key: KEY"
            raise ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
        if route == "/metrics" and not matches[0]:
            message = "the metrics tell of every client's requests; ask for them with the server's first API key"
            raise ApiError(403, message, code="insufficient_permissions")

    def identify(self, scope: Scope) -> Identity:
        """The address is the socket's peer, never a header's claim. A token counts even where no key is required."""
        if self._share_prefixes:
            return ()
        address, _ = scope["client"] or ("", 0)
        return (*_credentials(scope), address)


def cache_scope(identity: Identity, body: Body) -> str:
    """JSON keeps the parts apart, so no value can pass for its neighbour's.

    A salt is a client's own request for privacy, and holds even on a server that shares prefixes.
    """
    labels = [body.prompt_cache_key, body.user, body.safety_identifier] if identity else []
    return _digest(json.dumps([identity, body.cache_salt, labels])).hex()
