"""DeepSpeed's policy classes, for scripts that name them. shardwise knows its families without them."""

from shardwise.module_inject import replace_policy as replace_policy
from shardwise.module_inject.replace_policy import *  # noqa: F403
