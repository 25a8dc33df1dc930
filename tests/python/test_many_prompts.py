"""`generate` on many prompts: columns of any kind, options for each, errors that name one, and progress."""

import io
import itertools
import os
import signal
import sys
import threading
import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import needs
import scripted
import servers
import shardwise
from processes import SCRIPTS, reports, run_ranks
from shardwise._util import progress
from shardwise.errors import ArgumentError, InputError, OutOfMemoryError
from shardwise.generation import generating

TEXTS = ["a", "bcd", "é!"]
IDS = [[5], [6, 7, 8], [9, 10]]
CHATS = [
    [{"role": "user", "content": "a"}],
    [{"role": "system", "content": "b"}, {"role": "user", "content": "c"}],
    [{"role": "user", "content": "d"}, {"role": "assistant", "content": "e"}],
]
FEW = {"max_new_tokens": 4, "logprobs": True}
SAMPLED = FEW | {"do_sample": True, "temperature": 3.0}
ENDLESS = {"max_new_tokens": servers.CONTEXT - 100, "eos_token_id": []}
COLUMNS = {
    "list": list,
    "generator": lambda entries: (entry for entry in entries),
    "values": lambda entries: dict(enumerate(entries)).values(),
    "series": lambda entries: pd.Series(entries, index=range(len(entries), 0, -1)),
    "parquet": lambda entries: pd.read_parquet(io.BytesIO(pd.DataFrame({"x": entries}).to_parquet()))["x"],
    "dataset": lambda entries: dataset({"x": entries})["x"],
}


def dataset(columns):
    datasets = pytest.importorskip("datasets", reason=needs.lacking("datasets", "no import"), exc_type=ImportError)
    return datasets.Dataset.from_dict(columns)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return servers.save_tiny(tmp_path_factory.mktemp("many"))


@pytest.fixture(scope="module")
def model(tiny):
    with shardwise.load(tiny.folder, device="cpu", threads=1, reproducible=True) as loaded:
        yield loaded


@pytest.fixture
def ctrl_c():
    """A shell's background jobs ignore the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


def wait_until_idle(model):
    deadline = time.monotonic() + 60
    while (stats := model._engine.stats()).running + stats.waiting:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_any_column_gives_what_its_prompts_give_alone(model, column):
    for prompts in (TEXTS, IDS, CHATS):
        assert model.generate(column(prompts), **FEW) == [model.generate(prompt, **FEW) for prompt in prompts]
    alone = [model.generate(messages=chat, **FEW) for chat in CHATS]
    assert model.generate(messages=column(CHATS), **FEW) == model.generate(CHATS, **FEW) == alone
    assert model.generate(column(IDS[1]), **FEW) == model.generate(IDS[1], **FEW)
    assert model.generate(messages=column(CHATS[1]), **FEW) == alone[1]


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_text_parts_are_read_as_text(model, column):
    parts = [[{**message, "content": [{"type": "text", "text": message["content"]}]} for message in c] for c in CHATS]
    assert model.generate(column(parts), **FEW) == model.generate(CHATS, **FEW)


def test_kinds_of_prompt_may_be_mixed(model):
    prompts = [TEXTS[0], np.array(IDS[1]), CHATS[0], {"input_ids": [1, 9, 10], "attention_mask": [0, 1, 1]}]
    expected = [model.generate(prompt, **FEW) for prompt in (TEXTS[0], IDS[1], CHATS[0], IDS[2])]
    assert model.generate(prompts, **FEW) == expected


@pytest.mark.parametrize("kind", ["generator", "series", "dataset"])
def test_an_empty_column_has_no_results(model, kind):
    assert model.generate(COLUMNS[kind]([])) == model.generate(messages=COLUMNS[kind]([])) == []


@pytest.mark.parametrize("kind", ["frame", "dataset", "set"])
def test_a_table_or_a_set_is_no_column(model, kind):
    table = set(TEXTS) if kind == "set" else {"frame": pd.DataFrame, "dataset": dataset}[kind]({"text": TEXTS})
    with pytest.raises(ArgumentError, match="one column of"):
        model.generate(table)


def test_a_prompts_own_options_replace_the_keywords(model):
    own = [
        {"max_new_tokens": 2, "logprobs": None},
        None,
        {"do_sample": True, "num_return_sequences": 2, "seed": np.int64(5), "top_logprobs": 2},
        {"suppress_tokens": np.arange(1, 2000)},
        {"suppress_tokens": np.where(np.arange(1, 2000) == 99, 0, np.arange(1, 2000))},  # It has the same repr.
        {"continue_final_message": False},
        {"max_new_tokens": 2, "logprobs": None},
    ]
    prompts = [*TEXTS, "a", "a", CHATS[2], CHATS[2]]
    alone = [model.generate(prompt, **FEW | (options or {})) for prompt, options in zip(prompts, own, strict=True)]
    assert model.generate(iter(prompts), prompt_options=iter(own), **FEW) == alone
    (out,) = model.generate([[1, 2, 3]], prompt_options=[{"max_length": 5}], **FEW)
    assert len(out.token_ids) == 2


def test_each_chat_may_have_its_own_template_arguments(load, tiny, tmp_path):
    words = servers.tokenizer()
    words.chat_template = "{{ messages[0].content }}{{ ending }}"
    model = load(servers.with_files(tiny, tmp_path, words=words), reproducible=True)
    own = [{"chat_template_kwargs": {"ending": "?"}}, {}]
    found = model.generate([CHATS[0]] * 2, chat_template_kwargs={"ending": "!"}, prompt_options=own, **FEW)
    assert found == model.generate(["a?", "a!"], **FEW)


@pytest.mark.parametrize("style", ["hermes", "harmony"])
def test_each_chat_may_have_its_own_constraint_which_begins_after_the_reasoning(load, tmp_path, style):
    replies = {"one": '{"n": 1}', "two": "yes"}
    script = {cue: scripted.reply(style, text, reasoning=f"On {text}.") for cue, text in replies.items()}
    model = load(scripted.save(tmp_path, style, script))
    chats = [[{"role": "user", "content": cue}] for cue in ("one", "two", "two")]
    own = [{"json_schema": {"type": "object"}}, {"choice": ["yes", "no"]}, None]
    *constrained, free = model.generate(chats, prompt_options=own, max_new_tokens=99)
    assert [(out.text, out.reasoning) for out in constrained] == [(text, f"On {text}.") for text in replies.values()]
    assert ("On yes." in free.text, free.reasoning) == (True, None)
    chunks = list(model.stream(chats[0], **own[0], max_new_tokens=99))
    assert "".join(chunk.text for chunk in chunks) == constrained[0].text
    assert "".join(chunk.reasoning for chunk in chunks) == constrained[0].reasoning
    with pytest.raises(InputError, match=r"^prompt 2: regex"):
        model.generate(chats, prompt_options=[*own[:2], {"regex": "("}])
    with pytest.raises(InputError, match=r"^regex"):
        model.generate(chats, regex="(")


def test_a_seed_gives_the_same_draws_however_the_requests_are_made(model, monkeypatch):
    prompts, options = ["a"] * 6, SAMPLED | {"num_return_sequences": 2}
    expected = model.generate(prompts, seed=3, **options)
    assert [out for pair in expected for out in pair] == model.generate("a", seed=3, num_return_sequences=12, **SAMPLED)
    assert len({tuple(out.token_ids) for pair in expected for out in pair}) == 12
    monkeypatch.setattr(generating, "_RUN_TOKENS", 2)
    own = [{"top_k": 0}, None, {"seed": 3}, None, {"top_k": 0}, None]
    assert model.generate(iter(prompts), seed=3, prompt_options=own, **options) == [
        *expected[:2],
        expected[0],
        *expected[3:],
    ]
    alone = [model.generate("a", seed=seed, **options) for seed in range(6)]
    assert model.generate(iter(prompts), seed=COLUMNS["dataset"](list(range(6))), **options) == alone
    assert model.generate(prompts, **options) != model.generate(prompts, **options)


@pytest.mark.parametrize(
    ("bad", "own", "error", "message"),
    [
        (None, None, ArgumentError, "prompt=None"),
        (float("nan"), None, ArgumentError, "prompt=nan"),
        ("\ud800", None, InputError, "no character"),
        ("a" * 2 * servers.CONTEXT, None, InputError, "context holds"),
        ([], None, InputError, "prompt is empty"),
        ([999], None, InputError, "id 999 is outside"),
        ([1] * servers.CONTEXT, None, InputError, "no room for a new one"),
        ([1] * 99, None, InputError, "max_length=50 leaves no room"),
        ([{"role": "user"}], None, InputError, "content"),
        ("a", {"top_p": 2, "do_sample": True}, InputError, "top_p=2"),
        ("a", {"max_new_token": 2}, ArgumentError, "did you mean"),
        ("a", {"seed": [1]}, ArgumentError, "seed="),
        ("a", {"pad_token_id": 1}, ArgumentError, "as a keyword"),
        ("a", {"continue_final_message": True}, ArgumentError, "apply to messages"),
        ("a", 7, ArgumentError, "prompt_options=7"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("index", [0, 17])
def test_a_bad_prompt_is_named_before_any_runs(model, bad, own, error, message, index):
    prompts, options, steps = ["a"] * 20, [None] * 20, model._engine.stats().steps
    prompts[index], options[index] = bad, own
    limit = {} if "new one" in message else {"max_length": 50}
    with pytest.raises(error, match=f"^prompt {index}: .*{message}"):
        model.generate(iter(prompts), prompt_options=options, **limit)
    stats = model._engine.stats()
    assert (stats.steps, stats.running, stats.waiting) == (steps, 0, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"prompt": TEXTS, "prompt_options": [{}]}, "prompt_options has 1 rows for 3 prompts"),
        ({"prompt": iter(TEXTS), "prompt_options": [{}]}, "prompt_options has no row for prompt 1"),
        ({"prompt": TEXTS, "prompt_options": itertools.repeat({})}, "prompt_options has more rows than the 3"),
        ({"prompt": TEXTS, "prompt_options": {"seed": 1}}, "prompt_options=.* is a dict; give a list"),
        ({"prompt": TEXTS, "seed": itertools.count()}, "seed holds too many seeds for 3"),
        ({"prompt": TEXTS, "max_new_token": 1}, "max_new_token is not"),
        ({"prompt": [[1, 2], [0, 0]], "pad_token_id": 0}, "prompt 1: the prompt holds only the pad token"),
        ({"prompt": [999]}, "token id 999"),
    ],
)
def test_an_error_names_a_prompt_only_if_one_of_several_is_at_fault(model, call, message):
    with pytest.raises(shardwise.Error, match=f"^{message}"):
        model.generate(**call, max_new_tokens=1)


def test_a_warning_points_at_the_call(model):
    with pytest.warns(UserWarning, match="top_p has no effect") as caught:
        model.generate(TEXTS, prompt_options=[{"top_p": 0.5}] * 3, **FEW)
    assert [warning.filename for warning in caught] == [__file__]
    assert model.generate(["a"], top_p=0.5, prompt_options=[{"do_sample": True}], **FEW)[0].token_ids


def test_an_error_in_the_engine_names_its_prompt_and_keeps_earlier_results(model):
    own = [None, None, {"suppress_tokens": range(servers.VOCABULARY - 1), "no_repeat_ngram_size": 1}, ENDLESS]
    with pytest.raises(InputError, match=r"^prompt 2: every token is banned") as raised:
        model.generate([*TEXTS, "a"], prompt_options=own, **FEW)
    wait_until_idle(model)
    assert raised.value.completed == model.generate(TEXTS[:2], **FEW)


def test_a_prompt_that_the_cache_cannot_hold_is_named_before_any_runs(load, tiny, device):
    model = load(tiny, kv_cache_bytes=servers.cache_bytes(tiny, 2, device))
    with pytest.raises(OutOfMemoryError, match=r"^prompt 1: .*129 tokens.*capped at 128"):
        model.generate([[1], [1] * 129], max_new_tokens=1)
    assert model._engine.stats().steps == 0
    assert len(model.generate([[1], [1] * 128], max_new_tokens=1)) == 2


def test_ctrl_c_cancels_every_prompt(model, ctrl_c):
    def interrupt():
        while not model._engine.stats().running:
            time.sleep(0.001)
        time.sleep(0.02)
        ctrl_c()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt) as raised:
        model.generate([[1]] * 600, **ENDLESS)
    wait_until_idle(model)
    assert raised.tb  # Its frames are still alive, so it is not their end that cancelled the requests.


def test_the_ids_of_a_batch_are_not_held_as_lists(model, monkeypatch):
    monkeypatch.setattr(generating, "_RUN_TOKENS", 10_000)
    prompts, tokens = 300, 1000
    column = itertools.chain(([260] * tokens for _ in range(prompts)), [[999]])
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"^prompt {prompts}"):
            model.generate(column, max_new_tokens=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * prompts * tokens  # A list's pointers alone take as much.


class Pipe(io.StringIO):
    pass


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("kind", "quiet_seconds", "rank", "options", "is_shown"),
    [
        (Terminal, 0, 0, {}, True),
        (Cell, 0, 0, {}, True),
        (Pipe, 0, 0, {}, False),
        (Terminal, 1000, 0, {}, False),
        (Terminal, 0, 1, {}, False),
        (Terminal, 0, 0, {"progress": False}, False),
    ],
)
def test_progress_is_shown_only_to_someone_who_waits(model, monkeypatch, kind, quiet_seconds, rank, options, is_shown):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(sys, "stderr", kind())
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", "2")
    model.generate(TEXTS, **FEW, **options)
    drawn = sys.stderr.getvalue()
    assert ("Reading" in drawn, "Generating" in drawn, "/3" in drawn, drawn != "") == (is_shown,) * 4
    model.generate("a", **FEW)
    assert sys.stderr.getvalue() == drawn


def test_progress_counts_the_prompts_that_pass_a_long_one(model, monkeypatch, ctrl_c):
    class Watcher(Terminal):
        def write(self, text):
            if "Generating" in text and "3/4" in text and not seen:
                seen.append(text)
                ctrl_c()

    seen = []
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", Watcher())
    with pytest.raises(KeyboardInterrupt):
        model.generate(["a", *TEXTS], prompt_options=[ENDLESS, None, None, None], **FEW)
    wait_until_idle(model)
    assert seen


def test_the_processes_of_a_launcher_stay_in_step_through_errors(tiny, device):
    first, second = reports(run_ranks(device, 2, SCRIPTS / "many_prompts.py", tiny.folder, device)[0])
    assert first == second
    assert first["early"].startswith("InputError: prompt 1: token id 999")
    assert first["late"].startswith("InputError: prompt 0: every token is banned")
    assert first["scored"] == first["logprobs"]
    assert len(first["logprobs"]) == 700
