"""A thinking block's signature, which clients send back unchanged. It proves nothing here.

It carries the reasoning that a client asked not to be shown, so that the model has it again on the next turn.
"""

import base64

_PREFIX = "shardwise."


def signature_of(omitted: str) -> str:
    return _PREFIX + base64.b64encode(omitted.encode()).decode()


def omitted_in(signature: str) -> str:
    """Nothing for another server's signature. A damaged one of ours raises ValueError."""
    if not signature.startswith(_PREFIX):
        return ""
    return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
