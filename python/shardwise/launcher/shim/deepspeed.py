"""Makes `import deepspeed` mean shardwise. Only scripts that the launcher starts have this folder on their path."""

import sys

import shardwise

sys.modules[__name__] = shardwise
