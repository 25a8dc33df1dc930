"""Finds other people's files, and describes their tensors as views that the engine reads."""
