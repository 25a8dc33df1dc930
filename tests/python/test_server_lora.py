"""A request's `model` chooses an adapter, on every route that generates and in `shardwise batch`."""

import json

import openai
import pytest
import torch
from typer.testing import CliRunner

from adapters import train
from servers import NAME, command_serving, save_tiny, serving
from shardwise.cli import app

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

MODELS = [NAME, "sql", "team/poet"]
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    base = save_tiny(tmp_path_factory.mktemp("base"))
    tuned = (train(base, tmp_path_factory.mktemp("lora"), seed=seed, target_modules="all-linear") for seed in (1, 2))
    return dict(zip(MODELS, [base, *tuned], strict=True))


@pytest.fixture(scope="module")
def server(references):
    with serving(references[NAME].folder, lora={name: references[name].folder for name in MODELS[1:]}) as client:
        yield client


def lora_flags(references):
    return [f"--lora={name}={references[name].folder}" for name in MODELS[1:]]


def test_adapters_are_listed_as_models(server):
    listed = [(model.id, getattr(model, "parent", None)) for model in server.openai.models.list()]
    assert listed == [(NAME, None), ("sql", NAME), ("team/poet", NAME)]
    assert server.openai.models.retrieve("team/poet").id == "team/poet"
    with pytest.raises(openai.NotFoundError, match="ask for tiny or sql or team/poet"):
        server.complete(model="other", prompt="a")


@pytest.mark.parametrize("name", MODELS)
def test_the_logprobs_of_a_prompt_and_its_completion_are_pefts(server, references, name):
    prompt = [5, 6, 7, 8]
    reply = server.complete(model=name, prompt=prompt, max_tokens=1, temperature=0, echo=True, logprobs=0)
    expected = torch.tensor(references[name].logits(prompt)).log_softmax(dim=1)
    expected = [*expected[range(3), prompt[1:]].tolist(), expected[3].max().item()]
    assert reply.model == name
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)


def test_every_chat_route_answers_with_the_adapter(server):
    texts = set()
    for name in MODELS:
        chat = server.chat(model=name, messages=HELLO, **GREEDY)
        response = server.openai.responses.create(model=name, input="Hello", max_output_tokens=12, temperature=0)
        message = json.loads(server.ask("POST", "/v1/messages", {"model": name, "messages": HELLO, **GREEDY})[1])
        assert chat.model == response.model == message["model"] == name
        assert chat.choices[0].message.content == response.output_text == message["content"][0]["text"]
        texts.add(response.output_text)
        assert server.ask("POST", "/tokenize", {"model": name, "prompt": "a"})[0].status == 200
    assert len(texts) == len(MODELS)


def test_the_commands_take_adapters(server, references, tmp_path):
    body, folder = {"prompt": "Hello there", **GREEDY}, references[NAME].folder
    expected = {name: server.complete(model=name, **body).choices[0].text for name in MODELS}
    assert len(set(expected.values())) == len(MODELS)
    with command_serving(folder, tmp_path / "log", "--reproducible", *lora_flags(references)) as command:
        assert {name: command.complete(model=name, **body).choices[0].text for name in MODELS} == expected

    files = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = (
        {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body | {"model": name}}
        for name in MODELS
    )
    files[0].write_text("\n".join(map(json.dumps, lines)))
    flags = ["--name", NAME, "--device", "cpu", "--threads", "1", "--reproducible", *lora_flags(references)]
    assert CliRunner().invoke(app, ["batch", *map(str, (folder, *files)), *flags]).exit_code == 0
    answers = map(json.loads, files[1].read_text().splitlines())
    assert {each["custom_id"]: each["response"]["body"]["choices"][0]["text"] for each in answers} == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["path"], "give NAME=PATH"), (["a=x", "a=y"], "another adapter"), ([f"{NAME}=x"], "or of the model")],
)
def test_a_wrong_flag_is_refused_before_anything_loads(flags, message):
    result = CliRunner().invoke(app, ["serve", "absent", "--name", NAME, *(f"--lora={flag}" for flag in flags)])
    assert result.exit_code != 0
    assert message in f"{result.exception} {result.output}"
