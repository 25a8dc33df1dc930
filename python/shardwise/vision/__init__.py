"""Images in a chat, as the rows that the engine takes in place of tokens.

`pictures` opens what a caller gave, `tower` runs transformers' image processor and vision tower on it, and `kinds` says
how each model type lays the result out. `reader` joins those, with a `cache` of results, and a call uses it through a
`reading`. Only `tower` needs PyTorch, which it imports when the first image comes.
"""

from shardwise.vision.reading import ImagePrompt, Measured, Reading, Vision

__all__ = ["ImagePrompt", "Measured", "Reading", "Vision"]
