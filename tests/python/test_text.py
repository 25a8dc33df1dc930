"""Text in and out: whole characters, stop strings and chat, with both kinds of tokenizer."""

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers

import shardwise
from reference import build_model
from shardwise.errors import InputError
from shardwise.text import TextStream, Tokenizer

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def byte_level():
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "ab"]
    tokenizer = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(letters)}, [("Ġ", "a"), ("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def byte_fallback():
    """Like SentencePiece: a mark for spaces, which is dropped at the start, and bytes for rare characters."""
    letters = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {token: index for index, token in enumerate(letters)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def pretrained(request):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=request.param(), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def folder(pretrained, tmp_path_factory):
    path = tmp_path_factory.mktemp("with_tokenizer")
    model = build_model("llama")
    model.resize_token_embeddings(len(pretrained) + 3, mean_resizing=False)  # Some ids have no token.
    model.save_pretrained(path)
    pretrained.save_pretrained(path)
    return path


TEXTS = st.text("ab é€😀\n", min_size=1, max_size=12)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(prompt=TEXTS, rest=TEXTS, size=st.integers(1, 3))
def test_streaming_never_splits_a_character(pretrained, prompt, rest, size):
    tokenizer = Tokenizer(pretrained)
    prompt_ids, ids = tokenizer.encode(prompt + "\n"), tokenizer.encode(prompt + "\n" + rest)
    stream, new = TextStream(tokenizer, prompt_ids), ids[len(prompt_ids) :]
    chunks = [stream.push(new[i : i + size], last=i + size >= len(new)) for i in range(0, len(new), size)]
    assert "".join(chunks) == rest


@settings(derandomize=True, deadline=None, max_examples=200)
@given(data=st.lists(st.sampled_from("é€😀�".encode() + b"\n"), min_size=2).map(bytes), cut=st.integers(1, 8))
def test_a_cut_character_replaces_no_other(pretrained, data, cut):
    """Also where the prompt ends inside a character, which the new text then has only if it completes it."""
    tokenizer = Tokenizer(pretrained)
    table = tokenizer.token_bytes()
    ids = [table.index(bytes([byte])) for byte in data]
    stream = TextStream(tokenizer, ids[:cut])
    text = "".join(stream.push([token], last=False) for token in ids[cut:]) + stream.push([], last=True)
    assert text == TextStream(tokenizer, ids[:cut]).push(ids[cut:], last=True)
    whole, before = data.decode(errors="replace"), data[:cut].decode(errors="replace")
    assert whole in (before + text, before[:-1] + text)


@pytest.mark.parametrize(("prompt", "new", "text"), [(2, 5, "€"), (3, 5, "€"), (2, 7, "€�"), (3, 4, ""), (5, 6, "�")])
def test_only_a_cut_character_of_the_new_text_is_marked(pretrained, prompt, new, text):
    tokenizer = Tokenizer(pretrained)
    ids = tokenizer.encode("é€😀")[-9:]
    assert TextStream(tokenizer, ids[:prompt]).push(ids[prompt:new], last=True) == text


def test_stop_strings_are_found_across_tokens(folder, pretrained):
    options = {"max_new_tokens": 200, "do_sample": True, "temperature": 5.0, "seed": 0}
    with shardwise.load(folder, device="cpu") as model:
        ids = model.generate("ab", **options).token_ids
        pieces = [pretrained.decode([token]) for token in ids]
        plain = [len(piece) == 1 and piece.isascii() for piece in pieces]
        end = next(i for i in range(20, 200) if all(plain[i - 3 : i]))
        out = model.generate("ab", stop_strings=["never there", "".join(pieces[end - 3 : end])], **options)
        assert (out.token_ids, out.finish_reason) == (ids[:end], "stop")
        with pytest.raises(InputError, match="stop string is empty"):
            model.generate("ab", stop_strings="")


@pytest.mark.parametrize("text", ["b a", "é€", "😀 ab"])
def test_stop_strings_see_the_bytes_of_every_token(folder, pretrained, text):
    """Bans every token but one at each step, which spells the text, starting in the prompt."""
    ids = Tokenizer(pretrained).encode("\n" + text)
    others = [token for token in range(len(pretrained) + 3) if token != ids[-1]]
    forced = {"eos_token_id": others, "min_new_tokens": 2, "max_new_tokens": 2}
    with shardwise.load(folder, device="cpu") as model:
        assert model.generate(ids[:-1], stop_strings=text, **forced).token_ids == ids[-1:]
        assert model.generate(ids[:-1], stop_strings="a" + text, **forced).token_ids == ids[-1:] * 2


def test_messages_use_the_chat_template(folder):
    with shardwise.load(folder, device="cpu") as model:
        out = model.generate(messages=[{"role": "user", "content": "{{ 1 + 1 }}"}], max_new_tokens=8)
        assert out.token_ids == model.generate("user: {{ 1 + 1 }}\nassistant:", max_new_tokens=8).token_ids
        with pytest.raises(InputError, match='"role"'):
            model.generate(messages=[{"content": "hello"}])


@pytest.mark.parametrize(("prompt", "message"), [("", "prompt is empty"), ("a\udc80", "no character")])
def test_bad_text(folder, prompt, message):
    with shardwise.load(folder, device="cpu") as model, pytest.raises(InputError, match=message):
        model.generate(prompt)
