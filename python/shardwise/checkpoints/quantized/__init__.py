"""Checkpoints that are published quantised. This finds their codes and scales, and the engine repacks those."""
