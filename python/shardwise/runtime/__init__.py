"""The part of DeepSpeed's runtime package that inference scripts import."""

from shardwise.runtime import utils as utils
