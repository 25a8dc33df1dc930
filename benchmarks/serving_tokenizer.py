"""A tokenizer of any size for a model with random weights, made without a download.

What a grammar's mask costs depends on the tokens: how many there are, how long, and how many hold a quote or start
like JSON. So the kinds of token have roughly the shares that they have in a large byte-level vocabulary.
"""

import itertools
import random
import string
from collections.abc import Callable, Iterator

import tokenizers

from shardwise._util.extras import from_transformers
from shardwise.text import Tokenizer

_LETTERS = "eeeeettttaaaooooiiinnnssshhrrrddllcumwfgypbvkjxqz"
_MARKS = "\"\"\"''',,,...:::;;))))(((]]][[}}}{{-->><=_/\\*#$!?+@%&|`"
_SCRIPTS = [(0x430, 32), (0x430, 32), (0x627, 36), (0x4E00, 2000), (0x3041, 83), (0xAC00, 600), (0xE01, 46), (0xE0, 23)]


def _extensions(rng: random.Random, start: Callable[[], str], letters: Callable[[str], str]) -> Iterator[str]:
    """As merges do, most tokens go on from a shorter one."""
    known = [start()]
    while True:
        stem = min(rng.choices(known, k=2), key=len) if rng.random() < 0.9 else start()
        known.append(stem + letters(stem))
        yield known[-1]


def _texts(size: int) -> Iterator[str]:
    rng = random.Random(0)

    def letters(_: str) -> str:
        return "".join(rng.choices(_LETTERS, k=rng.choice([1, 1, 1, 2, 2, 3, 4])))

    def foreign(stem: str = "") -> str:
        fitting = [(first, count) for first, count in _SCRIPTS if stem and first <= ord(stem[-1]) < first + count]
        first, count = rng.choice(fitting or _SCRIPTS)
        return chr(first + rng.randrange(count))

    def mark(_: str = "") -> str:
        return rng.choice(_MARKS)

    kinds = [
        (36, _extensions(rng, lambda: " ", letters)),
        (20, _extensions(rng, str, letters)),
        (11, _extensions(rng, lambda: " " + rng.choice(string.ascii_uppercase), letters)),
        (7, _extensions(rng, lambda: rng.choice(string.ascii_uppercase), letters)),
        (11, _extensions(rng, lambda: rng.choice("..__(-/\t="), letters)),
        (26, _extensions(rng, lambda: rng.choice(["", " "]) + foreign(), foreign)),
        (
            6,
            (run + rng.choice(["", "", "\n", "\n\n"]) for run in _extensions(rng, lambda: rng.choice(["", " "]), mark)),
        ),
    ]
    numbers = (f"{number:0{digits}}" for digits in (2, 3) for number in range(10**digits))
    spaces = (blank * count + end for count in range(1, 65) for blank in " \t" for end in ("", "\n"))
    yield from itertools.islice(itertools.chain(numbers, spaces), size // 8)
    shares, sources = zip(*kinds, strict=True)
    while True:
        yield from map(next, rng.choices(sources, shares, k=size))


def synthetic_tokenizer(size: int) -> Tokenizer:
    """Every byte, then words, numbers, punctuation and other scripts, and last an end token."""
    whole = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {token: index for index, token in enumerate(sorted(whole.alphabet()))}
    for text in _texts(size):
        if len(vocabulary) >= size - 1:
            break
        vocabulary.setdefault(whole.pre_tokenize_str(text)[0][0], len(vocabulary))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(from_transformers("PreTrainedTokenizerFast")(tokenizer_object=tokenizer, eos_token="<|end|>"))
