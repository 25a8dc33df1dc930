"""New weights for a loaded model, from a trainer's memory."""

from shardwise.training.updater import Updater

__all__ = ["Updater"]
