"""Images in a chat, as the rows that the engine takes in place of tokens.

`pictures` opens what a caller gave, `tower` runs transformers' image processor and vision tower on it, and `kinds` says
how each model type lays the result out. `reader` joins those, with a `cache` of results. Only `tower` needs PyTorch,
which it imports when the first image comes.
"""

from shardwise.vision.reader import ImagePrompt, Reading, Vision

__all__ = ["ImagePrompt", "Reading", "Vision"]
