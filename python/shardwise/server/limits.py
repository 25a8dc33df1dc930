"""What the server accepts. docs/serving.md states each of these."""

from dataclasses import dataclass

MAX_CHOICES = 128  # Prompts times `n`.
MAX_MESSAGES = 8192  # Also the parts of one message.
MAX_CONTAINERS = 2**18  # Objects and arrays in a body.
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 64
MAX_TOOLS = 1024  # Also the calls of one message.
MAX_COUNTED_TOKENS = 2**18  # For tokenizing alone, unless the context is longer.
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
MAX_TEMPLATE_ARGUMENT_BYTES = 2**16  # As JSON.
MAX_URL_LENGTH = 8192  # Of an image that is not in the body.
IMAGE_BODY_BYTES = 32 * 2**20  # The default limit on a body, if the model takes images.

# A reply's size is reckoned before its tokens are known, from these typical sizes.
TOKEN_BYTES = 4
COMPLETION_LOGPROB_BYTES = 32
CHAT_LOGPROB_BYTES = 80


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 4 * 2**20
    queue: int = 1024  # Choices that are running or waiting.
    reply_bytes: int = 64 * 2**20
    patience: float = 60  # Seconds for a client to send its headers, to send its body, or to go on reading a reply.
    image_hosts: tuple[str, ...] = ()  # From which images may be fetched.
    fetch_seconds: float = 10  # For all of a request's images.
    reads_image_files: bool = False  # Only where the requests are the operator's own.
