"""Makes `import deepspeed` mean shardwise. Only scripts that the launcher starts have this folder on their path."""

import sys

import shardwise
from shardwise.compat import hf_config

hf_config.install()
sys.modules[__name__] = shardwise
