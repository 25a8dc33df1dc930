"""Text to ids and back, through the model's own tokenizer."""

from shardwise.text.files import has_tokenizer
from shardwise.text.stream import TextStream
from shardwise.text.tokenizer import PromptTooLongError, Tokenizer, require_tokenizer

__all__ = ["PromptTooLongError", "TextStream", "Tokenizer", "has_tokenizer", "require_tokenizer"]
