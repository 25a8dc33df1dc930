"""Compiles grammars within limits. It is a process of its own, given the folder of llguidance's library and seconds.

Each grammar comes on stdin after a line with its size, and is answered with one byte.

llguidance bounds most of its work, but not all: a long chain of rules overflows its stack, and many patterns that must
all hold take minutes. Either would take the engine's process along.
"""

import importlib
import resource
import sys

_MEMORY = 2**30
_STACK = 2**20  # Less than the threads have that compile it afterwards.


def main() -> None:
    sys.path.append(sys.argv[1])
    library = importlib.import_module("_lib")  # Without its package, which takes longer to import than Python to start.
    for kind, limit in (
        (resource.RLIMIT_CPU, int(sys.argv[2])),
        (resource.RLIMIT_DATA, _MEMORY),
        (resource.RLIMIT_STACK, _STACK),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
    tokenizer = library.LLTokenizer("byte")
    while size := sys.stdin.buffer.readline():
        library.LLMatcher(tokenizer, sys.stdin.buffer.read(int(size)).decode(), log_level=0).compute_bitmask()
        print(end=".", flush=True)


if __name__ == "__main__":
    main()
