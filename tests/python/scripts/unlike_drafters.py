"""Gives each rank its own heads: unlike_drafters.py MODEL DEVICE FOLDER..., where a folder has heads for each rank."""

import functools
import os
import sys
from pathlib import Path

import shardwise
from processes import failure_of, report

model, device, *folders = sys.argv[1:]
for folder in map(Path, folders):
    load = functools.partial(shardwise.load, model, device=device, speculate=folder / os.environ["RANK"], timeout=60)
    report(**{folder.name: failure_of(load)})
