"""Reads small files that people type, in whatever editor."""

import codecs
import re
from pathlib import Path


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Each line that is neither blank nor a comment, stripped, with its number."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell writes.
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    lines = (line.strip() for line in re.split(r"\r\n|\r|\n", text))
    return [(number, line) for number, line in enumerate(lines, 1) if line and not line.startswith("#")]
