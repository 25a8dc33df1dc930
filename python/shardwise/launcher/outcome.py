"""How a job ended, in words."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    status: int = 0
    problem: str | None = None

    def after_stopping(self, frozen: Sequence[str], cleanup_errors: Sequence[str]) -> "Outcome":
        """Adds what was found while the ranks were stopped."""
        if self.problem is None:
            return Outcome(1, "; ".join(cleanup_errors)) if cleanup_errors else self
        notes = [f"{rank} was frozen (by SIGSTOP or a debugger)" for rank in frozen]
        ending = f"all {'other ' * bool(cleanup_errors)}ranks have been stopped"
        return Outcome(self.status, "; ".join(dict.fromkeys([self.problem, *notes, *cleanup_errors, ending])))


def how_it_ended(code: int) -> str:
    """`code` is an exit status, or minus a signal."""
    if code >= 0:
        return f"exited with status {code}"
    hint = ", as happens when the host runs out of memory" if code == -signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


def failure(who: str, code: int) -> Outcome:
    return Outcome(code % 256 or 1, f"{who} {how_it_ended(code)}")


def signalled(who: str, number: int) -> Outcome:
    return Outcome(1, f"{who} got {signal.Signals(number).name}")


def survivors(processes: Sequence[int], host: str | None) -> list[str]:
    return [f"process {process} on {host or 'this host'} outlived SIGKILL" for process in processes]
