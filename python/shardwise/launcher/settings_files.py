"""The lines of a hostfile or of a file of variables."""

import re
from pathlib import Path

from shardwise._util.text_files import read_text


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Each line that is neither blank nor a comment, stripped, with its number."""
    lines = (line.strip() for line in re.split(r"\r\n|\r|\n", read_text(path)))
    return [(number, line) for number, line in enumerate(lines, 1) if line and not line.startswith("#")]
