"""Constraints on a reply, as grammars whose masks the engine builds with llguidance.

llguidance is imported only once a constraint is used.
"""

from shardwise.grammar.checks import Checker
from shardwise.grammar.compiler import Compiler
from shardwise.grammar.rules import choice_rule, grammar_rule, json_rule, regex_rule

__all__ = ["Checker", "Compiler", "choice_rule", "grammar_rule", "json_rule", "regex_rule"]
