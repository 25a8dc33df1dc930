"""`shardwise generate`, and how commands fail."""

import dataclasses
import inspect
import json
import shutil
import subprocess
import sys

import pytest
import transformers
import typer
from typer.testing import CliRunner

import shardwise
from shardwise import devices
from shardwise.bench.run import benchmark
from shardwise.cli import app
from shardwise.cli.load_flags import LoadFlags
from test_text import byte_level


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    path = shutil.copytree(reference("gpt2-vocabulary").folder, tmp_path_factory.mktemp("cli"), dirs_exist_ok=True)
    transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level()).save_pretrained(path)
    return str(path)


def run(*arguments, **options):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result


def defaults_of(function):
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def test_each_load_flag_is_an_option_with_the_same_default():
    flags = LoadFlags()
    assert flags.for_load().items() <= defaults_of(shardwise.load).items()
    assert flags.for_engine().items() <= defaults_of(devices.engine_options).items()
    assert flags.for_checkpoint().items() <= defaults_of(benchmark).items()


@pytest.mark.parametrize("command", ["generate", "chat", "serve", "verify", "bench"])
def test_a_command_that_loads_a_model_takes_every_load_flag(command):
    defaults = {option.name: option.default for option in typer.main.get_command(app).commands[command].params}
    assert dataclasses.asdict(LoadFlags()).items() <= defaults.items()


def test_generate_prints_only_the_text(folder, device):
    with shardwise.load(folder, device=device) as model:
        expected = model.generate("[b]é", max_new_tokens=240, do_sample=True, temperature=3, seed=1).text
    flags = ["--device", f"{device},{device}", "--max-new-tokens", "240", "--temperature", "3", "--seed", "1"]
    result = run("generate", folder, "[b]é", *flags)
    assert expected
    assert result.stdout == expected + "\n"
    assert "2 ranks" in result.stderr
    assert run("generate", folder, "-", *flags, input="[b]é").stdout == result.stdout


def test_generate_takes_template_arguments_and_generation_settings(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ ending }}")
    (tmp_path / "generation_config.json").write_text('{"num_beams": 4}')
    settings = {"num_beams": 1, "suppress_tokens": list(range(94, 60_000))}  # That leaves printable ASCII.
    flags = ["--device", "cpu", "--max-new-tokens", "20", "--generation-config", json.dumps(settings)]
    chat = ["generate", str(tmp_path), "-", "--chat", "--chat-template-kwargs", '{"ending": "?"}', *flags]
    expected = run("generate", str(tmp_path), "Hi?", *flags).stdout
    assert run(*chat, input="\ufeffHi").stdout == expected != run("generate", str(tmp_path), "Hi", *flags).stdout
    assert "stdin is not UTF-8" in str(CliRunner().invoke(app, chat, input=b"\xe9").exception)


@pytest.mark.parametrize("value", ["{", "[1]"])
def test_a_flag_that_is_no_json_object_is_refused(folder, value):
    result = CliRunner().invoke(app, ["generate", folder, "Hi", "--generation-config", value])
    assert result.exit_code == 2
    assert "JSON" in result.stderr


@pytest.mark.parametrize("pickled", [False, True])
def test_pytorch_is_imported_only_for_pickles(folder, reference, tmp_path, pickled):
    flags = ["Hi", "--device", "cpu", "--max-new-tokens", "240", "--temperature", "3", "--seed", "1"]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    if pickled:
        (tmp_path / "model.safetensors").unlink()
        reference("gpt2-vocabulary").save_pickles(tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "shardwise", "generate", tmp_path, *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == run("generate", folder, *flags).stdout
    assert (" torch.nn\n" in result.stderr) == pickled


def test_an_error_is_one_line_and_a_failing_status(folder):
    command = [sys.executable, "-m", "shardwise", "generate", folder, "Hi", "--tp", "9", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines()[-1] == "error: tp=9 is more than the model's 4 attention heads; use tp=4 or fewer"
    assert "Traceback" not in result.stderr
