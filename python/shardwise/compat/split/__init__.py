"""Splits a model that the engine has no family for, inside PyTorch."""
