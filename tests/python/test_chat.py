"""`shardwise chat`."""

import os
import pty
import shutil
import signal
import subprocess

from typer.testing import CliRunner

import shardwise
from processes import environment
from reference import save_word_tokenizer
from servers import COMMAND, cache_bytes
from shardwise.cli import app

pytest_plugins = ["server_fixtures"]

SAMPLING = ["--max-new-tokens", "12", "--temperature", "0.8", "--seed", "5"]


def chat(folder, lines, *flags):
    return CliRunner().invoke(app, ["chat", str(folder), "--reproducible", *flags], input=lines)


def replies(model, system, texts):
    messages, found = [{"role": "system", "content": system}], []
    for text in texts:
        messages.append({"role": "user", "content": text})
        found.append(model.generate(messages=messages, max_new_tokens=12, do_sample=True, temperature=0.8, seed=5).text)
        messages.append({"role": "assistant", "content": found[-1]})
    return found


def test_each_reply_sees_the_conversation_until_it_is_cleared(tiny, load, device):
    model = load(tiny, reproducible=True)
    expected = [*replies(model, "Be brief", ["Héllo", "And?"]), *replies(model, "Be brief", ["And?"])]
    assert expected[1] != expected[2]
    result = chat(tiny.folder, "Héllo\r\n\nAnd?\n/clear\nAnd?", "--system", "Be brief", "--device", device, *SAMPLING)
    assert (result.exit_code, result.stdout_bytes.decode()) == (0, "".join(f"{text}\n" for text in expected))


def test_a_full_context_drops_the_oldest_messages_and_says_so(tiny):
    flags = ["--system", "S", "--device", "cpu", "--kv-cache-bytes", str(cache_bytes(tiny, 2)), *SAMPLING]
    first, second = "x" * 60, "y" * 60
    result = chat(tiny.folder, f"{first}\n{second}\n", *flags)
    with shardwise.load(tiny.folder, device="cpu", reproducible=True) as model:
        expected = [*replies(model, "S", [first]), *replies(model, "S", [second])]
    assert result.stdout_bytes.decode() == "".join(f"{text}\n" for text in expected)
    assert result.stderr.count("no longer sees the oldest 1") == 1
    assert "cannot hold" in str(chat(tiny.folder, "z" * 200, *flags).exception)


def test_template_arguments_reach_every_turn(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content + ending }}")
    result = chat(folder, "a\nb\n", "--device", "cpu", "--chat-template-kwargs", '{"ending": "?"}', *SAMPLING)
    with shardwise.load(folder, device="cpu", reproducible=True) as model:
        expected = model.generate(["a?", "b?"], max_new_tokens=12, do_sample=True, temperature=0.8, seed=[5, 5])
    assert result.stdout_bytes.decode() == "".join(f"{out.text}\n" for out in expected)


def test_a_processors_template_serves_where_the_tokenizer_has_none(reference, tmp_path):
    folder = shutil.copytree(reference("llama").folder, tmp_path / "model")
    save_word_tokenizer(folder)
    (folder / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }} w7"}', "utf-8-sig")
    with shardwise.load(folder, device="cpu") as model:
        reply = model.generate(messages=[{"role": "user", "content": "w5"}], max_new_tokens=4)
        assert reply.token_ids == model.generate("w5 w7", max_new_tokens=4).token_ids


def test_a_model_without_a_template_is_refused(reference):
    assert "has no chat template" in str(chat(reference("gpt2").folder, "Hi\n", "--device", "cpu").exception)


def test_in_a_terminal_ctrl_c_stops_a_reply_and_errors_do_not_end_the_chat(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    template = "{{ raise_exception('not that') if messages[-1].content == 'bad' else messages[-1].content }}"
    (folder / "chat_template.jinja").write_text(template)
    screen, terminal = pty.openpty()
    command = [*COMMAND, "chat", folder, "--device", "cpu", "--threads", "1", "--temperature", "2", "--seed", "0"]
    command += ["--generation-config", '{"eos_token_id": null}']  # So the reply goes on until it is stopped.
    command = ["env", "--default-signal=INT", *command]  # Tests that run in the background ignore it.
    process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment(TERM="dumb"))
    os.close(terminal)

    def read_until(enough):
        shown = b""
        while not enough(shown):
            shown += os.read(screen, 65536)
        return shown

    try:
        read_until(lambda shown: shown.endswith(b"> "))
        os.write(screen, b"bad\n")
        read_until(lambda shown: b"not that" in shown and shown.endswith(b"> "))
        os.write(screen, b"Hi\n")
        reply = read_until(lambda shown: len(shown) > 3000)
        assert not {0x07, 0x08, 0x1B} & set(reply)  # One token in a hundred is one of these.
        process.send_signal(signal.SIGINT)
        read_until(lambda shown: shown.endswith(b"\r\n> "))
        os.write(screen, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        os.close(screen)
