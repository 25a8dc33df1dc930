"""Measures speed as a user meets it: through `generate`, with Python, attention and sampling included."""
