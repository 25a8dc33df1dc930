"""Tool calls and reasoning in a model's replies: their format, a parser for it, and grammars that enforce it."""

from shardwise.tools.deltas import Content, Delta, Reasoning, ToolCall
from shardwise.tools.parser import ReplyParser
from shardwise.tools.reply_format import ReplyFormat
from shardwise.tools.use import Tool, ToolUse

__all__ = ["Content", "Delta", "Reasoning", "ReplyFormat", "ReplyParser", "Tool", "ToolCall", "ToolUse"]
