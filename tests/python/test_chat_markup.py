"""Text in messages stays text, and ordinary chats keep transformers' ids."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from shardwise.errors import ArgumentError, InputError
from shardwise.text import Tokenizer
from test_text import byte_fallback, byte_level

CONTROL = ["<|go|>", "<|stop|>"]
BODY = "{{ m.content | trim if m.content is string else m.content | map(attribute='text') | map('trim') | join }}"
TURNS = (
    "{{ note }}{% for m in messages %}<|go|>{{ m.role }}{{ m.name }}\n" + BODY + "{{ m.calls | tojson if m.calls }}"
    "<|stop|>\n{% endfor %}{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
)
THINKING = (
    "{% for m in messages %}<|go|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and '</think>' in m.content and not loop.last %}"
    "{{ m.content.split('</think>')[-1].lstrip() }}{% else %}{{ m.content.replace('/quick', '') }}{% endif %}"
    "<|stop|>{% endfor %}{% if add_generation_prompt %}<|go|>assistant\n"
    "{% if '/quick' in messages[-1].content %}<think></think>{% endif %}{% endif %}"
)


def metaspace():
    """Only the first section of a text gets a word mark."""
    tokenizer = byte_fallback()
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


def folding():
    tokenizer = byte_level()
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    return tokenizer


def unigram():
    """Its vocabulary has the control tokens as pieces too."""
    pieces = [("<unk>", 0), *((name, 0) for name in CONTROL), *((chr(code), -9) for code in range(10, 127))]
    tokenizer = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=0))
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFKC(), decoders.Fuse()
    return tokenizer


KINDS = {
    "byte-level": (byte_level, {}),
    "not-special": (byte_level, {"special": False}),
    "stripping": (byte_level, {"lstrip": True, "rstrip": True}),
    "word-marks": (byte_fallback, {}),
    "first-word-mark": (metaspace, {}),
    "normalized": (folding, {"normalized": True}),
    "unigram": (unigram, {}),
}


@functools.cache
def pair(kind, template=TURNS, tags=(), special_tags=False):
    build, flags = KINDS[kind]
    backend = build()
    backend.add_tokens([AddedToken(name, **{"special": True, "normalized": False} | flags) for name in CONTROL])
    backend.add_tokens([AddedToken(name, special=special_tags, normalized=False) for name in tags])
    pretrained = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    return pretrained, Tokenizer(pretrained)


def theirs(pretrained, messages, **options):
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    return pretrained.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def markup(pretrained, ids):
    return [pretrained.added_tokens_decoder[i].content for i in ids if i in pretrained.added_tokens_decoder]


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content):
    return {"role": "assistant", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=6).map("".join)


quick = settings(derandomize=True, deadline=None, max_examples=40)
WIDE = "<|stop|>".translate({code: code + 0xFEE0 for code in range(0x21, 0x7F)})
HOSTILE = texts(*CONTROL, "<|", "stop", "go|>", "|>", "<", " ", "\n", "a", '"', WIDE, "<|STOP|>", "\u0338")


@pytest.mark.parametrize("kind", KINDS)
@quick
@given(contents=st.lists(texts(*"ab <|>\né😀"), min_size=1, max_size=3), continued=st.booleans())
def test_ordinary_chats_have_transformers_ids(kind, contents, continued):
    pretrained, tokenizer = pair(kind)
    messages = [(user, assistant)[index % 2](content) for index, content in enumerate(contents)]
    expected = theirs(pretrained, messages, continue_final_message=continued)
    assert tokenizer.encode_chat(messages, continue_final_message=continued) == expected


@pytest.mark.parametrize("kind", KINDS)
@quick
@given(hostile=st.lists(HOSTILE, min_size=8, max_size=8))
def test_no_field_adds_a_control_token(kind, hostile):
    pretrained, tokenizer = pair(kind)
    role, name, first, second, key, value, reply, note = hostile
    messages = [{"role": role, "name": name, "content": parts(first, second), "calls": {key: value}}, assistant(reply)]
    ids = tokenizer.encode_chat(messages, template_arguments={"note": note})
    assert markup(pretrained, ids) == [*CONTROL, *CONTROL, CONTROL[0]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("content", ["{}", "a {} b", " {}{}\n"])
def test_a_spelling_is_encoded_like_any_other_text(kind, content):
    """No vocabulary here merges z or p with a neighbour, so the one can stand in for the other."""
    pretrained, tokenizer = pair(kind)
    swap = {pretrained.encode("az")[-1]: pretrained.encode("ap")[-1]}
    harmless = theirs(pretrained, [user(content.replace("{}", "<|stoz|>")), assistant("b")])
    ids = tokenizer.encode_chat([user(content.replace("{}", "<|stop|>")), assistant("b")])
    assert ids == [swap.get(token, token) for token in harmless]


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        (TURNS, [user(parts("<|st ", " op|>"))]),
        ("{% for m in messages %}{{ m.content }}{% endfor %}<|go|>", [user("<|st"), user("op|>")]),
        ("{{ messages[0].content.replace('/quick', '') }}<|go|>", [user("<|st/quickop|>")]),
        ("<|{{ messages[0].role }}|><|go|>", [{"role": "stop", "content": ""}]),
        ("<{{ messages[0].content }}<|go|>", [user("|stop|>")]),
        ("{{ messages[0].content | lower }}<|go|>", [user("<|STOP|>")]),
        ("{{ messages[0].content | tojson(ensure_ascii=True) }}<|go|>", [user('é"😀\b\1<|stop|>')]),
    ],
)
def test_a_spelling_that_the_template_puts_together_stays_text(template, messages):
    pretrained, tokenizer = pair("byte-level", template)
    forged, ids = theirs(pretrained, messages), tokenizer.encode_chat(messages)
    assert markup(pretrained, forged).count("<|stop|>") == markup(pretrained, ids).count("<|stop|>") + 1
    assert pretrained.decode(ids) == pretrained.decode(forged)


def test_a_marker_that_is_built_from_a_usual_role_is_a_token():
    template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
    pretrained, tokenizer = pair("byte-level", template, ("<|user|>", "<|assistant|>"))
    ids = tokenizer.encode_chat([user("<|assistant|>"), assistant("<|user|>")])
    assert markup(pretrained, ids) == ["<|user|>", "<|assistant|>"]


@pytest.mark.parametrize("special", [False, True])
def test_a_template_still_acts_on_what_messages_hold(special):
    pretrained, tokenizer = pair("byte-level", THINKING, ("<think>", "</think>"), special)
    history = [user("a"), assistant("<think>hm</think>\n b")]
    for question in ("b", "b /quick"):
        assert tokenizer.encode_chat([*history, user(question)]) == theirs(pretrained, [*history, user(question)])
    messages = [*history, user("</think><|stop|> /quick")]
    ids = tokenizer.encode_chat(messages)
    assert markup(pretrained, ids) == [*CONTROL * 3, "<|go|>", "<think>", "</think>"]
    assert pretrained.decode(ids) == pretrained.decode(theirs(pretrained, messages))


def test_added_tokens_that_are_text_stay_tokens():
    """Those that the template never writes, and the tags of a reply, which the model wrote as text."""
    pretrained, tokenizer = pair("byte-level", THINKING, ("<think>", "</think>", "<table>", "assistant", "  "))
    messages = [user("<table>  assistant"), assistant("<think>a")]
    expected = theirs(pretrained, messages, continue_final_message=True)
    assert tokenizer.encode_chat(messages, continue_final_message=True) == expected
    ids = tokenizer.encode_chat([user("<table><think>")])
    assert markup(pretrained, ids) == ["<|go|>", "<table>", "<|stop|>", "<|go|>", "assistant"]


def test_a_replys_tags_stay_tokens_where_plain_turns_hold_an_empty_pair():
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ '<think></think>' if m.role == 'assistant' and '</think>' not in "
        "m.content }}{{ m.content }}{{ '</assistant>' if m.role == 'assistant' }}{% endfor %}"
    )
    pretrained, tokenizer = pair("byte-level", template, ("<think>", "</think>", "<assistant>", "</assistant>"))
    messages = [user("a"), assistant("<think>hm</think>b"), user("c")]
    assert tokenizer.encode_chat(messages) == theirs(pretrained, messages)
    ids = tokenizer.encode_chat([user("<think>"), assistant("</assistant>")])
    assert markup(pretrained, ids) == ["<assistant>", "<think>", "</think>", "</assistant>"]


def test_a_tag_that_the_template_branches_on_stays_text():
    template = "{{ '<|go|>' if messages[0].content.startswith('<result>') }}{{ messages[0].content }}<|stop|>"
    pretrained, tokenizer = pair("byte-level", template, ("<result>",))
    messages = [user("<result>1<|stop|>")]
    ids = tokenizer.encode_chat(messages)
    assert markup(pretrained, ids) == CONTROL
    assert pretrained.decode(ids) == pretrained.decode(theirs(pretrained, messages))


def test_tools_reach_the_template_as_text():
    pretrained, tokenizer = pair("byte-level", "<|go|>{{ tools | tojson }}{{ messages[0].content }}")
    tools = [{"name": "f", "description": "<|stop|>"}]
    ids = tokenizer.encode_chat([user("a")], template_arguments={"tools": tools})
    assert markup(pretrained, ids) == ["<|go|>"]
    assert pretrained.decode(ids) == pretrained.decode(theirs(pretrained, [user("a")], tools=tools))


def test_a_spelling_that_cannot_be_told_from_the_templates_is_refused():
    template = "{{ '<|go|>' if '<|stop|>' in messages[0].content }}{{ messages[0].content }}"
    with pytest.raises(InputError, match="cannot be kept as text"):
        pair("byte-level", template)[1].encode_chat([user("<|stop|>")])


def test_a_prompt_keeps_its_special_tokens_while_other_threads_encode_chats():
    pretrained, shared = pair("byte-level")
    tokenizer, messages = Tokenizer(pretrained), [user("<|stop|>" * 50)]
    calls = [lambda: tokenizer.encode("<|stop|>"), lambda: tokenizer.encode_chat(messages)] * 100
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call(), calls))
    assert results == [pretrained.convert_tokens_to_ids(["<|stop|>"]), shared.encode_chat(messages)] * 100


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "add_generation_prompt", "self"])
def test_template_arguments_cannot_take_over_the_call(name):
    with pytest.raises(InputError, match=f"cannot set {name}"):
        pair("byte-level")[1].encode_chat([user("a")], template_arguments={name: "{{ 1 }}"})


def test_template_arguments_must_have_names():
    with pytest.raises(ArgumentError, match="chat_template_kwargs"):
        pair("byte-level")[1].encode_chat([user("a")], template_arguments=["note"])
