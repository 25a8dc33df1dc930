"""Compares the engine with transformers on this machine."""
