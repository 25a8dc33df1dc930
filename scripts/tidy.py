"""Runs clang-tidy on all that a build folder compiles, CUDA and tests included.

clang-tidy takes files in the build's groups, since most of its time goes to the standard headers. A group hides a
missing include of ours, which --alone finds by compiling each C++ file by itself. CUDA files would take seconds each.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STANDARD = "-std=c++20"


def compiler_flags(entry: dict[str, str]) -> list[str]:
    """The flags for clang. It knows few of nvcc's, so CUDA files get a list of their own."""
    compiler, *words = (word for word in shlex.split(entry["command"]) if Path(word).name != "ccache")
    if entry["file"].endswith(".cu"):
        toolkit = Path(compiler).resolve().parent.parent
        cuda = ["-xcuda", f"--cuda-path={toolkit}", "--cuda-device-only", "--cuda-gpu-arch=sm_90", "-nocudalib"]
        return [*cuda, STANDARD, f"-I{ROOT / 'src'}", "-isystem", f"{toolkit}/include/cccl", "-w"]
    return [word for word in words[: words.index("-o")] if not word.startswith(("-mtls", "-W"))]


def members(file: str) -> list[str]:
    """The files of a unity group. Any other file has none."""
    return re.findall(r'#include "(.+)"', Path(file).read_text()) if Path(file).parent.name == "Unity" else []


def our_units(build: Path) -> list[tuple[str, list[str]]]:
    """Each file or group, with its flags. The sanitized tests compile some of the engine's a second time."""
    units = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        tops = ["tests"] if "-fsanitize" in entry["command"] else ["src", "tests"]
        sources = members(entry["file"]) or [entry["file"]]
        if any(Path(sources[0]).is_relative_to(ROOT / top) for top in tops):
            units.append((entry["file"], compiler_flags(entry)))
    unbuilt = {str(path) for path in (ROOT / "src/cuda/absent.cpp", *ROOT.glob("examples/cpp/*.cpp"))}
    flags = [STANDARD, f"-I{ROOT / 'src'}", f"-I{ROOT / 'include'}"]
    return units + [(file, flags) for file in sorted(unbuilt - {*dict(units)})]


def lookup_flags(flags: list[str]) -> list[str]:
    """Those that find headers or define names."""
    pairs = zip(["", *flags], flags, strict=False)
    return [word for before, word in pairs if word.startswith(("-I", "-D", "-isystem")) or before == "-isystem"]


def passes(command: list[str]) -> bool:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def all_pass(commands: list[list[str]], report: str) -> bool:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(passes, commands))
    print(report.format(f"{sum(passed)} of {len(passed)}"))
    return all(passed)


def compile_alone(build: Path) -> bool:
    (header := build / "standard.hpp").write_text("#include <bits/stdc++.h>\n")
    # A header that was compiled with other definitions is silently parsed again, which takes four times as long.
    compiler = ["g++", STANDARD, "-DNDEBUG", "-Werror=invalid-pch"]
    subprocess.run([*compiler, "-xc++-header", header], check=True)
    commands = [
        [*compiler, "-fsyntax-only", "-include", str(header), *lookup_flags(flags), member]
        for file, flags in our_units(build)
        for member in members(file)
        if member.endswith(".cpp")
    ]
    return all_pass(commands, "g++: {} files compile alone")


def tidy(build: Path) -> bool:
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy"]
    commands = [[*command, file, "--", *flags] for file, flags in our_units(build)]
    return all_pass(commands, "clang-tidy: {} files and groups are clean")


def main() -> None:
    check = compile_alone if "--alone" in sys.argv[2:] else tidy
    sys.exit(not check(Path(sys.argv[1]).resolve()))


if __name__ == "__main__":
    main()
