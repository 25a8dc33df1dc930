"""The examples in README.md and docs/ run as they are written, a page at a time, in an empty folder."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import transformers
import typer
from markdown_it import MarkdownIt

import needs
import warm
from cases import fields_of
from image_models import SEEING, Seeing, photo
from processes import environment, run
from shardwise.checkpoints.folder import ModelFolder
from shardwise.cli import app
from shardwise.errors import NotFoundError
from shardwise.launcher.flags import read_flags

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GPT2 = "openai-community/gpt2"
PORT = 8000  # Of the servers in the examples.

# Commands that are only checked for their flags and files, and why. Any other command is run.
NOT_RUN = {
    r"make (run|test)\b": "it starts these tests, or builds what they use",
    r"pip install ": "it changes the environment; `make test-package` installs in each way",
    r"cmake -S \. ": "it compiles for minutes; test_cpp_package.py configures so, and installs the present build",
    r"scontrol |shardwise launch .*--(hostfile|no_ssh)": "it needs several hosts; test_launcher_hosts.py makes some",
    r"shardwise bench |python benchmarks/|scripts/gpu_check\.sh ": "it measures for minutes, or on a GPU",
}


def blocks(page):
    """Languages and code. Diagrams, output and data are no examples."""
    fences = (token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence")
    return [(fence.info, fence.content) for fence in fences if fence.info not in ("", "text", "json")]


def commands(code):
    """Each command of a block, with the assignments that come before it."""
    assignments = ""
    for line in code.replace("\\\n", "").splitlines():
        if re.fullmatch(r'\w+="[^"]*"', line):
            assignments += f"{line}; "
        elif line.strip() and not line.startswith("#"):
            yield assignments, line


def is_run(command):
    return not any(re.match(pattern, command) for pattern in NOT_RUN)


def with_warm_start(command):
    """A shell function for those commands that import PyTorch."""
    starts = {"launch": warm.launch()[:-1], "verify": [warm.python(), "-m", "shardwise"]}
    found = re.search(r"\bshardwise (launch|verify) ", command)
    return f'shardwise() {{ {shlex.join(starts[found[1]])} "$@"; }}; ' if found else ""


def is_example(language, code):
    return language != "sh" or any(is_run(command) for _, command in commands(code))


NOT_RUN_COMMANDS = [
    pytest.param(assignments, command, id=f"{page.name}: {command[:50]}")
    for page in PAGES
    for language, code in blocks(page)
    if language == "sh"
    for assignments, command in commands(code)
    if not is_run(command)
]


@pytest.fixture(scope="module")
def large_models(tmp_path_factory):
    """Folders with the hub names of models that are too large to fetch."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(ModelFolder(GPT2).path)
    except NotFoundError as problem:
        needs.skip("hub", str(problem))
    folder = tmp_path_factory.mktemp("large")
    small = transformers.GPTJConfig(n_embd=64, n_head=4, n_layer=1, rotary_dim=8, n_positions=128)
    for part in (transformers.GPTJForCausalLM(small), tokenizer):
        part.save_pretrained(folder / "EleutherAI/gpt-j-6b")
    transformers.BloomConfig(hidden_size=14336, n_head=112, n_layer=70).save_pretrained(folder / "bigscience/bloom")
    return folder


def add_model_and_photo(folder):
    text_type, text = fields_of("qwen3_5")
    Seeing.built(folder / "Qwen/Qwen3.5-9B", "qwen3_5", text | {"model_type": text_type}, SEEING["qwen3_5"][-1])
    photo(44, 28).save(folder / "photo.jpg")


class Reader:
    """Someone who follows a page. Servers stay up until the page ends."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.variables = {
            "HOME": folder,
            "HF_HOME": huggingface_hub.constants.HF_HOME,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "DS_ACCELERATOR": "cpu",
            "CUDA_VISIBLE_DEVICES": "",  # The examples' two ranks would want two GPUs.
        }

    def start(self, command):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(
            list(map(str, command)), cwd=self.folder, env=environment(**self.variables), **options
        )
        self.stack.enter_context(process)
        self.stack.callback(process.send_signal, signal.SIGTERM)
        return process

    def finish(self, command):
        process = self.start(command)
        output, _ = process.communicate("Hello\n", timeout=240)
        assert process.returncode == 0, f"{command[-1]}\n{output}"

    def serve(self, line):
        try:
            socket.create_server(("127.0.0.1", PORT)).close()
        except OSError:
            needs.skip("port", f"port {PORT} is taken")
        output = ""
        for text in self.start(["bash", "-c", line]).stdout:
            if "http://" in text:
                return
            output += text
        pytest.fail(f"{line}\n{output}")

    def install_library(self):
        if not (ROOT / "build/dev/libshardwise.so").exists():
            needs.skip("library", "the library is not built in build/dev; run `make test`")
        self.finish(["cmake", "--install", ROOT / "build/dev", "--prefix", ".local", "--component", "library"])

    def sh(self, code):
        for assignments, command in commands(code):
            if "cmake --install" in command:
                self.install_library()
            elif command.startswith("shardwise serve") and is_run(command):
                self.serve(assignments + command)
            elif is_run(command):
                self.finish(["bash", "-o", "pipefail", "-c", with_warm_start(command) + assignments + command])

    def python(self, code):
        (script := self.folder / "example.py").write_text(code)
        is_launched = re.search(r"^import deepspeed", code, re.MULTILINE)
        self.finish([*warm.launch(), "--num_gpus", 2, script] if is_launched else [warm.python(), script])


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(is_example(*block) for block in blocks(page))], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, tmp_path, large_models):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for publisher in large_models.iterdir():
        (tmp_path / publisher.name).symlink_to(publisher)
    (tmp_path / "infer.py").write_text("import os\nassert os.environ['WORLD_SIZE'] == '2'\n")
    if page.name == "images.md":
        add_model_and_photo(tmp_path)
    with contextlib.ExitStack() as stack:
        reader = Reader(tmp_path, stack)
        for language, code in blocks(page):
            {"sh": reader.sh, "python": reader.python}[language](code)


@pytest.mark.parametrize(("assignments", "command"), NOT_RUN_COMMANDS)
def test_a_command_that_is_not_run_has_known_flags_and_files(assignments, command):
    assert run(["bash", "-n", "-c", assignments + command]).returncode == 0
    program, *words = command.split()
    if program == "shardwise":
        words = run(["bash", "-c", f"{assignments}shardwise() {{ printf '%s\\n' \"$@\"; }}; {command}"]).stdout
        name, *arguments = words.splitlines()
        if name == "launch":
            read_flags(arguments)
        else:
            typer.main.get_command(app).commands[name].make_context(name, arguments)
    elif program == "python":
        source = (ROOT / words[0]).read_text()
        assert all(f'"{word}"' in source for word in words if word.startswith("--"))
    elif program == "make":
        assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    elif program == "pip":
        project = (ROOT / "pyproject.toml").read_text()
        assert all(f"\n{extra} = [" in project for extra in re.search(r"\[(.*?)\]", command)[1].split(","))
    elif "/" in program:
        assert words[0] in (ROOT / program).read_text()
