"""How `generate` and `stream` read a prompt: padding, chats, and the tokenizer's files."""

import codecs
import io
import json
import shutil

import pytest
import sentencepiece
import torch
import transformers
from tokenizers import processors

from reference import Reference, build_model
from shardwise.errors import ArgumentError, CheckpointError, InputError
from shardwise.text import PromptTooLongError, Tokenizer
from test_text import byte_fallback

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{{ mood }}{% endif %}"
)
HELLO = [{"role": "user", "content": "ab"}]
WORD, PAD, START, END_OF_TURN, END_OF_TEXT = 259, 260, 261, 262, 263
FEW = {"max_new_tokens": 6}


@pytest.fixture(scope="module")
def pretrained():
    backend = byte_fallback()
    backend.add_special_tokens(["<pad>", "<s>", "<|end|>", "</s>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|end|>", "padding_side": "left"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, model_input_names=["input_ids", "attention_mask"], **names
    )


@pytest.fixture(scope="module")
def saved(pretrained, tmp_path_factory):
    model, folder = build_model("llama"), tmp_path_factory.mktemp("prompts")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model.resize_token_embeddings(len(pretrained), mean_resizing=False)
    model.generation_config.update(pad_token_id=PAD, eos_token_id=END_OF_TEXT)
    pretrained.save_pretrained(folder)
    return Reference.saved(model, folder)


@pytest.fixture
def model(load, saved):
    return load(saved)


def only(token):
    """Options that leave the model one token to choose."""
    return {"suppress_tokens": [other for other in range(END_OF_TEXT + 1) if other != token], "max_new_tokens": 2}


def test_padding_is_not_read(model, saved, pretrained):
    batch = pretrained(["a", "b ab ba b"], padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    expected = saved.model.generate(**batch, **FEW)[:, ids.shape[1] :].tolist()
    for results in (
        model.generate(batch, **FEW),
        model.generate(ids, **FEW),
        model.generate(ids.masked_fill(mask == 0, 7), attention_mask=mask.bool().numpy(), **FEW),
    ):
        assert [result.token_ids for result in results] == expected
    chunks = model.stream(ids[:1], attention_mask=mask[:1], **FEW)
    assert [token for chunk in chunks for token in chunk.token_ids] == expected[0]


def test_a_pad_token_is_read_where_it_is_not_padding(model, saved, pretrained):
    ids = pretrained.encode("a<pad><pad><pad>")
    expected = saved.generate(ids, **FEW)
    assert model.generate(ids, **FEW).token_ids != expected
    assert model.generate("a<pad><pad><pad>", **FEW).token_ids == expected
    for options in ({"attention_mask": [1] * len(ids)}, {"pad_token_id": None}):
        assert model.generate(ids, **options, **FEW).token_ids == expected
    assert model.generate([PAD], **FEW).token_ids == saved.generate([PAD], **FEW)
    inside = [WORD, PAD, PAD, WORD]
    assert model.generate([PAD, *inside, PAD], **FEW).token_ids == saved.generate(inside, **FEW)
    assert saved.generate(inside, **FEW) != saved.generate([WORD, WORD], **FEW)


def test_the_tokenizer_may_name_the_pad_token(load, saved, tmp_path):
    shutil.copytree(saved.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text("{}")
    assert load(tmp_path).generate([PAD, PAD, PAD, WORD], **FEW).token_ids == saved.generate([WORD], **FEW)


@pytest.mark.parametrize("token", [START, END_OF_TURN, END_OF_TEXT])
def test_padding_that_may_be_text_needs_a_mask(model, saved, token):
    with pytest.raises(InputError, match=f"id {token}.*attention_mask"):
        model.generate([[token, token, WORD], [1, 2, 3]], **FEW)
    with pytest.raises(InputError, match="attention_mask"):
        model.generate([[WORD, token], [1, 2]], pad_token_id=token, **FEW)
    text = [token, WORD, token]
    (one, other) = model.generate([text, text], pad_token_id=token, eos_token_id=None, **FEW)
    assert one.token_ids == other.token_ids == saved.generate(text, eos_token_id=None, **FEW)


def test_a_long_prompt_is_refused_before_the_next_is_read(model):
    with pytest.raises(InputError, match="context holds"):
        model.generate(["a" * 5000, "\ud800"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"prompt": [1, 2], "attention_mask": [1]}, InputError, "1 entries for a prompt of 2"),
        ({"prompt": [[1], [2]], "attention_mask": [[1]]}, InputError, "1 rows for 2"),
        ({"prompt": [1, 2], "attention_mask": [0, 0]}, InputError, "hides all"),
        ({"prompt": [1, 2], "attention_mask": [1, 2]}, ArgumentError, "ones and zeros"),
        ({"prompt": "a", "attention_mask": [1]}, ArgumentError, "the prompt is text"),
        ({"prompt": [PAD, PAD]}, InputError, "only the pad token"),
        ({"prompt": HELLO[0]}, ArgumentError, "as messages"),
        ({"messages": HELLO, "attention_mask": [1]}, ArgumentError, "not to messages"),
        ({"prompt": "a", "chat_template_kwargs": {}}, ArgumentError, "apply to messages"),
    ],
)
def test_arguments_that_do_not_fit_the_prompt_are_refused(model, call, error, message):
    with pytest.raises(error, match=message):
        model.generate(**call)


def test_an_empty_prompt_is_the_start_token(model, saved):
    assert model.generate("", **FEW).token_ids == saved.generate([START], **FEW)
    assert model.generate("", **only(WORD)).text == "a a"


def test_only_a_chat_ends_at_the_tokenizers_end_token(model):
    assert model.generate(messages=HELLO, **only(END_OF_TURN)).token_ids == [END_OF_TURN]
    assert model.generate(messages=HELLO, **only(END_OF_TEXT)).token_ids == [END_OF_TEXT]
    assert model.generate("ab", **only(END_OF_TURN)).token_ids == [END_OF_TURN] * 2


def test_only_a_new_reply_loses_its_leading_space(model):
    assert model.generate(messages=HELLO, **only(WORD)).text == "a a"
    assert "".join(chunk.text for chunk in model.stream(messages=HELLO, **only(WORD))) == "a a"
    assert model.generate("b", **only(WORD)).text == " a a"
    assert model.generate(messages=[*HELLO, {"role": "assistant", "content": "b"}], **only(WORD)).text == " a a"


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, ""),
        ({"continue_final_message": False}, "<|end|><s>assistant\n"),
        ({"continue_final_message": False, "chat_template_kwargs": {"mood": "ba"}}, "<|end|><s>assistant\nba"),
    ],
)
def test_a_final_assistant_message_is_continued_by_default(model, options, ending):
    out = model.generate(
        messages=[*HELLO, {"role": "assistant", "content": "b"}], logprobs=True, max_new_tokens=1, **options
    )
    expected = model.generate(f"user\nab<|end|><s>assistant\nb{ending}", logprobs=True, max_new_tokens=1)
    assert (out.token_ids, out.logprobs) == (expected.token_ids, expected.logprobs)


def test_a_long_text_is_refused_from_its_start(model, monkeypatch):
    text, lengths, encode = "ab " * 2_000_000, [], model._tokenizer._tokenizer.encode
    spy = lambda piece, **options: lengths.append(len(piece)) or encode(piece, **options)  # noqa: E731
    monkeypatch.setattr(model._tokenizer._tokenizer, "encode", spy)
    for call in (model.generate, model.logits, lambda _: model.stream(messages=[{"role": "user", "content": text}])):
        with pytest.raises(PromptTooLongError, match=r"60000\d\d characters"):
            call(text)
    assert 0 < sum(lengths) < len(text) / 20


def test_a_long_text_that_just_fits_is_encoded(pretrained):
    text = "<|end|>" * 20_000  # The pieces that are counted end inside the token.
    assert Tokenizer(pretrained).encode(text, limit=20_001) == [START, *[END_OF_TURN] * 20_000]


@pytest.mark.parametrize("template", ["chat_template.jinja", "additional_chat_templates/default.jinja"])
def test_a_byte_order_mark_and_crlf_change_no_token(saved, pretrained, tmp_path, template):
    folder = shutil.copytree(saved.folder, tmp_path / "model")
    (folder / template).parent.mkdir(exist_ok=True)
    (folder / "chat_template.jinja").rename(folder / template)
    for path in [*folder.glob("*.json"), folder / template]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Tokenizer.from_folder(folder).encode_chat(HELLO) == Tokenizer(pretrained).encode_chat(HELLO)
    (folder / template).write_text(TEMPLATE, encoding="utf-16")
    with pytest.raises(CheckpointError, match=f"{template} is not UTF-8"):
        Tokenizer.from_folder(folder)


@pytest.mark.parametrize("configured", [False, True])
def test_a_lone_sentencepiece_model_gives_its_own_ids(saved, tmp_path, configured):
    text, file = "the cat sat on the mat é", io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 280, "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text[:-2]]), model_writer=file, minloglevel=2, num_threads=1, **options
    )
    shutil.copy(saved.folder / "config.json", tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(file.getvalue())
    if configured:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    tokenizer = Tokenizer.from_folder(tmp_path)
    ids = [token for token in tokenizer.encode(text) if token not in tokenizer.special_tokens.values()]
    assert ids == sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode(text)
    assert tokenizer.decode(ids) == text
