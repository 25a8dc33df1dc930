"""What the server answers, through the official client, against transformers and `Model.generate`."""

import collections

import numpy as np
import pytest
import torch

from servers import END, NAME, NEVER_ENDS, TURN, only, serving, tokenizer, with_files
from shardwise.errors import ConfigError
from shardwise.server.served import ServedModel

pytest_plugins = ["server_fixtures"]

HELLO = [{"role": "user", "content": "Héllo {{ 1 + 1 }}"}]
HELLO_TEXT = "<|turn|>user: Héllo {{ 1 + 1 }}\n<|turn|>assistant:"
LOGPROB_TOLERANCE = 1e-4  # Reordered float32 sums move these logits by about 1e-6.


def reference_logprobs(tiny, ids):
    return torch.tensor(tiny.logits(ids)).log_softmax(-1).numpy()


def streamed_texts(chunks):
    texts = collections.defaultdict(str)
    for chunk in chunks:
        for choice in chunk.choices:
            texts[choice.index] += choice.text if hasattr(choice, "text") else choice.delta.content
    return [texts[index] for index in range(len(texts))]


def test_a_split_model_answers_as_transformers_does(tiny, device):
    words = tokenizer()
    ids = words.encode(HELLO_TEXT)
    new = tiny.generate(ids, max_new_tokens=24, do_sample=False)
    assert len(new) == 24
    with serving(tiny.folder, device=device, tp=2, reproducible=False) as server:
        options = {"max_tokens": 24, "temperature": 0}
        whole = server.chat(messages=HELLO, **options)
        texts = [
            whole.choices[0].message.content,
            *streamed_texts(server.chat(messages=HELLO, stream=True, **options)),
            server.complete(prompt=HELLO_TEXT, **options).choices[0].text,
            *streamed_texts(server.complete(prompt=ids, stream=True, **options)),
        ]
    assert texts == [words.decode(new, skip_special_tokens=True)] * 4
    assert (whole.model, whole.choices[0].finish_reason) == (NAME, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), 24)


def test_choices_are_those_of_generate_for_each_prompt_in_turn(server):
    prompts, sampling = ["a b", "é"], {"seed": 7, "temperature": 1.5, "top_p": 0.9}
    extra = {"top_k": 100, "min_p": 0.01, "repetition_penalty": 1.3}
    outs = server.model.generate(
        prompts, do_sample=True, num_return_sequences=3, max_new_tokens=60, **sampling, **extra
    )
    outs = [*outs[0], *outs[1]]
    options = {"prompt": prompts, "n": 3, "max_tokens": 60, "extra_body": extra, **sampling}

    whole = server.complete(**options)
    assert [(c.index, c.text, c.finish_reason) for c in whole.choices] == [
        (index, out.text, out.finish_reason) for index, out in enumerate(outs)
    ]
    assert len({out.text for out in outs}) == 6
    new_tokens = sum(len(out.token_ids) for out in outs)
    usage = whole.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, new_tokens, 5 + new_tokens)

    *chunks, last = server.complete(stream=True, stream_options={"include_usage": True}, **options)
    assert streamed_texts(chunks) == [out.text for out in outs]
    assert sorted(c.index for chunk in chunks for c in chunk.choices if c.finish_reason) == list(range(6))
    assert (last.choices, last.usage) == ([], usage)


def test_equal_prompts_of_a_list_draw_apart_and_the_first_as_it_does_alone(server):
    options = {"seed": 0, "max_tokens": 30, "n": 2, **only("abcdef")}
    texts = [choice.text for choice in server.complete(prompt=["roll"] * 5, **options).choices]
    assert len(set(texts)) == 10
    assert texts[:2] == [choice.text for choice in server.complete(prompt="roll", **options).choices]


def test_the_models_token_rules_apply_as_in_transformers(tiny, tmp_path):
    prompt = tiny.prompt(9)
    plain = tiny.generate(prompt, max_new_tokens=20, do_sample=False)
    rules = {"suppress_tokens": plain[:1], "no_repeat_ngram_size": 1, "forced_eos_token_id": 70}
    wanted = tiny.generate(prompt, max_new_tokens=20, do_sample=False, **rules)
    folder = with_files(tiny, tmp_path, generation=rules | {"eos_token_id": END})
    for changes, new in [(None, wanted), (dict.fromkeys(rules), plain)]:
        with serving(folder, changes=changes) as server:
            (choice,) = server.complete(prompt=prompt, max_tokens=20, temperature=0, logprobs=0).choices
        rows = reference_logprobs(tiny, prompt + new)[len(prompt) - 1 : -1]
        assert choice.logprobs.token_logprobs == pytest.approx(rows[range(len(new)), new], abs=LOGPROB_TOLERANCE)
    assert wanted != plain


@pytest.mark.parametrize("setting", [{"typical_p": 0.5}, {"penalty_alpha": 0.6}])
def test_a_setting_that_only_some_requests_would_meet_stops_the_server_from_starting(server, setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        ServedModel(server.model, NAME, setting)


def test_defaults_are_to_sample_sixteen_tokens_with_a_fresh_seed(server):
    first, second = (server.complete(prompt="a", **NEVER_ENDS) for _ in range(2))
    assert first.usage.completion_tokens == 16
    assert first.choices[0].text != second.choices[0].text
    assert first.id != second.id
    greedy = [server.complete(prompt="a", n=2, temperature=cold).choices for cold in (0, 1e-60)]
    assert len({choice.text for choices in greedy for choice in choices}) == 1


def test_the_models_generation_settings_fill_in_what_a_request_leaves_out(tiny, tmp_path):
    settings = {"do_sample": True, "top_k": 1, "max_length": 20, "stop_strings": ["yy"], "eos_token_id": END}
    with serving(with_files(tiny, tmp_path, generation=settings)) as server:

        def texts(**options):
            return {choice.text for choice in server.complete(prompt="a", n=4, max_tokens=40, **options).choices}

        assert texts() == texts(temperature=0)
        assert len(texts(extra_body={"top_k": 0})) == 4
        assert (texts(**only("y")), texts(stop=[], **only("y"))) == ({""}, {"y" * 40})


def test_the_end_token_stops_and_is_not_text(server):
    reply = server.chat(messages=HELLO, logit_bias={str(END): 100})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "stop")
    assert reply.usage.completion_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_are_cut_from_the_text(server, stream):
    def ask(**options):
        reply = server.complete(prompt="x", max_tokens=200, seed=1, temperature=2, stream=stream, **options)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        return "".join(choice.text for choice in choices), choices[-1].finish_reason

    text, reason = ask(**only("xyz"))
    assert (len(text), reason) == (200, "length")
    late = text[100:108]
    assert ask(stop=["never", late], **only("xyz")) == (text[: text.index(late)], "stop")
    assert ask(stop=text[-3:] + "!", **only("xyz")) == (text, "length")  # What was held back comes out.
    assert ask(stop="xy", **only("y")) == ("y" * 200, "length")  # The prompt is not searched.


def test_a_stop_string_may_name_a_special_token(server):
    options = {"prompt": "a", "max_tokens": 5, "logit_bias": {str(TURN): 100}}
    replies = [server.complete(stop=stop, **options) for stop in ("<|turn|>", "turn")]
    found = [(r.choices[0].text, r.choices[0].finish_reason, r.usage.completion_tokens) for r in replies]
    assert found == [("", "stop", 1), ("", "length", 5)]


def test_penalties_and_biases_follow_openais_formula(tiny, device):
    prompt, presence, frequency, biases = [70, 71, 70], 0.3, -0.1, {70: 4.0, 90: 3.5, END: -100}
    with serving(tiny.folder, device=device) as server:
        options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": biases}
        found = server.complete(prompt=prompt, max_tokens=30, temperature=0, logprobs=0, **options).choices[0].logprobs
        plain = server.complete(prompt=prompt, max_tokens=30, temperature=0, logprobs=0, logit_bias=biases)
    new, logprobs = [], []
    for _ in range(30):
        row = reference_logprobs(tiny, prompt + new)[-1]
        counts = np.bincount(new, minlength=len(row)) if new else np.zeros(len(row))
        scores = row - frequency * counts - presence * (counts > 0)
        scores[list(biases)] += list(biases.values())
        new.append(int(scores.argmax()))
        logprobs.append(row[new[-1]])
    assert found.token_logprobs == pytest.approx(logprobs, abs=LOGPROB_TOLERANCE)
    assert found.tokens != plain.choices[0].logprobs.tokens


def test_chat_logprobs_spell_the_text_in_bytes(server, tiny):
    options = {"messages": HELLO, "max_tokens": 40, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    choice = server.chat(**options).choices[0]
    entries = choice.logprobs.content
    ids = tokenizer().encode(HELLO_TEXT)
    new = tiny.generate(ids, max_new_tokens=40, do_sample=False)
    rows = reference_logprobs(tiny, ids + new)[len(ids) - 1 : -1]
    for entry, row in zip(entries, rows, strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(np.sort(row)[:-4:-1], abs=LOGPROB_TOLERANCE)
        assert entry.top_logprobs[0].to_dict() == entry.model_dump(exclude={"top_logprobs"})
    spelled = b"".join(bytes(entry.bytes) for entry in entries if not entry.token.startswith("<|"))
    assert spelled.decode(errors="replace") == choice.message.content
    assert any(entry.token.startswith("\\x") for entry in entries)
    _, *chunks = server.chat(stream=True, **options)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


def test_echo_scores_the_prompt(tiny, device):
    prompt = "é<|turn|> ab" + "q" * 300  # Several steps' worth of scores.
    ids = tokenizer().encode(prompt)
    options = {"prompt": [prompt, "q"], "echo": True, "logprobs": 2, "temperature": 0, "n": 2, **only("z")}
    with serving(tiny.folder, device=device, tp=2) as server:
        first, again, short, _ = server.complete(max_tokens=2, **options).choices
        chunks = [chunk.choices[0] for chunk in server.complete(max_tokens=2, stream=True, **options)]
        alone = server.complete(**options | {"prompt": ids, "max_tokens": 0})

    assert (first.text, short.text) == (prompt + "zz", "qzz")
    found, ids = first.logprobs, ids + tokenizer().encode("zz")
    assert found.tokens[:6] == ["bytes:\\xc3", "bytes:\\xa9", "<|turn|>", " a", "b", "q"]
    assert found.text_offset == [0, 0, 1, 9, 11, *range(12, len(first.text))]
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    rows = reference_logprobs(tiny, ids)[:-1]
    assert found.token_logprobs[1:] == pytest.approx(rows[range(len(rows)), ids[1:]], abs=LOGPROB_TOLERANCE)
    for top, row, token in zip(found.top_logprobs[1:], rows, found.tokens[1:], strict=True):
        assert max(top.values()) == pytest.approx(row.max(), abs=LOGPROB_TOLERANCE)
        assert token in top
        assert len(top) <= 3
    assert again.logprobs == found
    assert short.logprobs.tokens == ["q", "z", "z"]

    for column, values in found.to_dict().items():
        assert [value for c in chunks if c.index == 0 for value in getattr(c.logprobs, column)] == values
    assert (alone.choices[0].text, alone.choices[0].finish_reason) == (prompt, "length")
    assert alone.choices[0].logprobs.token_logprobs == found.token_logprobs[:-2]
    assert alone.usage.completion_tokens == 0


def test_echo_and_no_new_tokens_each_work_alone(server):
    choice = server.complete(prompt="é\n", echo=True, max_tokens=2, stop="é", **only("z")).choices[0]
    assert (choice.text, choice.logprobs) == ("é\nzz", None)
    (chunk,) = server.complete(prompt="a", max_tokens=0, logprobs=1, stream=True)
    assert (chunk.choices[0].text, chunk.choices[0].finish_reason) == ("", "length")
    assert chunk.choices[0].logprobs.tokens == []


def test_messages_in_every_spelling_reach_the_template(server):
    def answer(messages):
        return server.chat(messages=messages, max_completion_tokens=12, seed=0).choices[0].message

    earlier = answer(HELLO)
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be brief"}, earlier.model_dump(), {"role": "user", "content": parts}]
    turns = ["system: Be brief", f"assistant: {earlier.content}", "user: one\ntwo"]
    text = "".join(f"<|turn|>{turn}\n" for turn in turns) + "<|turn|>assistant:"
    assert answer(messages).content == server.complete(prompt=text, max_tokens=12, seed=0).choices[0].text


def test_the_clients_stream_helper_assembles_a_chat(server):
    options = {"messages": HELLO, "max_tokens": 30, "n": 3, "seed": 3, "logprobs": True}
    with server.openai.chat.completions.stream(model=NAME, **options) as stream:
        deltas = [(c.index, c.delta.role) for event in stream if event.type == "chunk" for c in event.chunk.choices]
        assembled = stream.current_completion_snapshot
    assert deltas[:3] == [(0, "assistant"), (1, "assistant"), (2, "assistant")]

    def contents(reply):
        return [(c.message.role, c.message.content, c.logprobs.content, c.finish_reason) for c in reply.choices]

    assert contents(assembled) == contents(server.chat(**options))
