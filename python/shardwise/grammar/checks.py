"""Whether llguidance can enforce a grammar, and if not, why, in the caller's terms."""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path
from subprocess import PIPE

from shardwise.errors import InputError, StateError
from shardwise.grammar import trial

_SMALL = 4096  # Characters. Without patterns, the slowest grammars known of this size compile in 0.02 s.
_LONGEST_REASON = 400

# Positions and quotes from the Lark that we wrote, and advice on options that a caller cannot set.
_NOISE = re.compile(r"\Aat \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \|.*|\. Enable '.*", re.DOTALL)
# The keywords behind the reasons that name none.
_KEYWORDS = {
    "regex parse error": "pattern",
    "Unable to determine if regex": "pattern",
    "Resource '": "$ref",
    "Failed to generate regex for": "minimum or maximum",
}


def unenforceable(name: str, reason: str) -> InputError:
    if len(reason) > _LONGEST_REASON:
        reason = f"{reason[: _LONGEST_REASON // 2]} ... {reason[-_LONGEST_REASON // 2 :]}"
    return InputError(f"{name} cannot be enforced: {reason}; change or remove that part")


class Checker:
    """Checks the parts of one grammar, which share one allowance of CPU time and one trial process. Close it."""

    def __init__(self, seconds: int = 1) -> None:
        self._seconds = seconds
        self._spent = 0.0  # In this process. The kernel counts the trial's.
        self._checks = 0
        self._trial: subprocess.Popen[bytes] | None = None

    def close(self) -> None:
        if self._trial:
            self._trial.kill()
            self._trial.communicate()

    def require_enforceable(self, lark: str, name: str, *, has_patterns: bool) -> None:
        from llguidance import LLMatcher

        self._checks += 1
        if self._spent > self._seconds:
            raise self._too_complex(name)
        if has_patterns or len(lark) > _SMALL:
            self._require_affordable(lark, name)
        start = time.thread_time()
        failed, messages = LLMatcher.validate_grammar_with_warnings(lark)
        self._spent += time.thread_time() - start
        if failed:
            reason = " ".join(_NOISE.sub("", messages[0]).split())
            keyword = next((f"{word}: " for head, word in _KEYWORDS.items() if reason.startswith(head)), "")
            raise unenforceable(name, keyword + reason)

    def _require_affordable(self, lark: str, name: str) -> None:
        """Compiles it in a process that may die of it, which takes about 20 ms to start."""
        from llguidance import _lib

        if self._trial is None:
            command = [sys.executable, "-I", "-S", trial.__file__, str(Path(_lib.__file__).parent), str(self._seconds)]
            self._trial = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True)
        process, data = self._trial, lark.encode()
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"%d\n%s" % (len(data), data))
            process.stdin.flush()
        if process.stdout.read(1):
            return
        self._trial = None
        complaint = process.communicate()[1].decode(errors="replace")
        if process.returncode >= 0:
            raise StateError(f"{name} could not be checked: {complaint[-_LONGEST_REASON:]}")
        raise self._too_complex(name)

    def _too_complex(self, name: str) -> InputError:
        together = " with those before it" * (self._checks > 1)
        return InputError(
            f"{name} is too complex: it takes more than {self._seconds} s to compile{together}, "
            "or its references nest too deep; simplify it"
        )


def require_enforceable(lark: str, name: str, *, has_patterns: bool = True, checker: Checker | None = None) -> None:
    """Without a `checker`, `lark` has an allowance of its own."""
    with contextlib.nullcontext(checker) if checker else contextlib.closing(Checker()) as chosen:
        chosen.require_enforceable(lark, name, has_patterns=has_patterns)
