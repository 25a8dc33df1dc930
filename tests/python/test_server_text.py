"""The server's spelling of tokens, against the tokenizer's own decoding."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.server.transcript import Cursor, Transcript, token_offsets
from shardwise.text import Tokenizer
from test_text import byte_fallback, byte_level

thorough = settings(derandomize=True, deadline=None, max_examples=200)
TOKENS = st.lists(st.lists(st.sampled_from(b"ab\xc3\xa9\xe2\x82"), max_size=3).map(bytes), min_size=1, max_size=12)


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def spelling(request):
    pretrained = transformers.PreTrainedTokenizerFast(tokenizer_object=request.param(), eos_token="<|end|>")
    pretrained.add_tokens(["▁▁", "é€"])  # As in Gemma, whose added tokens go through the decoder.
    tokenizer = Tokenizer(pretrained)
    return tokenizer, tokenizer.token_bytes()


@thorough
@given(text=st.lists(st.sampled_from([*"ab é€😀\n▁", "<|end|>"]), min_size=1).map("".join))
def test_token_bytes_spell_what_the_tokenizer_decodes(spelling, text):
    tokenizer, table = spelling
    ids = tokenizer.encode("b" + text)
    assert b"".join(table[token] for token in ids).decode().removeprefix(" ") == tokenizer.decode(ids, special=True)
    assert list(tokenizer.special_tokens) == ["<|end|>"]


@thorough
@given(tokens=TOKENS, stops=st.lists(st.text("abé", min_size=1, max_size=4).map(str.encode), max_size=3))
def test_a_transcript_is_the_text_before_the_first_stop(tokens, stops):
    transcript, data, text = Transcript(stops), b"", ""
    for count, token in enumerate(tokens, 1):
        data += token
        starts = [data.find(stop) for stop in stops if stop in data]
        text += transcript.push(token, last=bool(starts) or count == len(tokens))
        if starts:
            break
    assert text == data[: min(starts, default=len(data))].decode(errors="replace")


def test_a_transcript_holds_back_no_more_than_it_must():
    transcript = Transcript([b"aab"])
    tokens = [b"xa", b"a", b"a", b"c\xc3", b"\xa9"]
    assert [transcript.push(token, last=False) for token in tokens] == ["x", "", "a", "aac", "é"]


@thorough
@given(tokens=TOKENS)
def test_a_token_of_whole_characters_is_found_at_its_offset(tokens):
    cursor, text = Cursor(), b"".join(tokens).decode(errors="replace")
    for token in tokens:
        offset = cursor.advance(token)
        assert not token.isascii() or text.startswith(token.decode(), offset)


@pytest.mark.parametrize(
    ("text", "tokens", "offsets"),
    [
        ("Hi you", ["<s>", " Hi", " you"], [0, 0, 2]),
        ("a</s>b c", [" a", "</s>", " ", "b", " c"], [0, 1, 5, 5, 6]),
        ("one  two\tsix", [" one", " two", " six"], [0, 3, 8]),
        ("e\u0301" * 20 + " x y", ["é"] * 20 + [" x", " y"], [0] * 21 + [42]),
    ],
)
def test_prompt_offsets_survive_what_tokenizers_add_drop_and_change(text, tokens, offsets):
    assert token_offsets(text, [token.encode() for token in tokens]) == offsets
