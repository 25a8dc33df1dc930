"""Establishes that a live model computes what the engine would."""
