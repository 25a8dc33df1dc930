"""Runs clang-tidy on every source file of a build folder, CUDA and tests included."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def compiler_flags(entry: dict[str, str]) -> list[str]:
    """The flags for clang. It knows few of nvcc's, so CUDA files get a list of their own."""
    compiler, *words = (word for word in shlex.split(entry["command"]) if Path(word).name != "ccache")
    if entry["file"].endswith(".cu"):
        toolkit = Path(compiler).resolve().parent.parent
        cuda = ["-xcuda", f"--cuda-path={toolkit}", "--cuda-device-only", "--cuda-gpu-arch=sm_90", "-nocudalib"]
        return [*cuda, "-std=c++20", f"-I{ROOT / 'src'}", "-isystem", f"{toolkit}/include/cccl", "-w"]
    return [word for word in words[: words.index("-o")] if not word.startswith(("-mtls", "-W"))]


def tidy(file: str, flags: list[str]) -> bool:
    result = subprocess.run(["clang-tidy", "--quiet", file, "--", *flags], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> None:
    entries = json.loads(Path(sys.argv[1], "compile_commands.json").read_text())
    ours = [
        entry for entry in entries if any(Path(entry["file"]).is_relative_to(ROOT / top) for top in ("src", "tests"))
    ]
    # The sanitized tests compile some of the engine's files a second time.
    jobs = [
        (entry["file"], compiler_flags(entry))
        for entry in ours
        if "-fsanitize" not in entry["command"] or Path(entry["file"]).is_relative_to(ROOT / "tests")
    ]
    unbuilt = {str(path) for path in (ROOT / "src/cuda/absent.cpp", *ROOT.glob("examples/cpp/*.cpp"))} - {*dict(jobs)}
    jobs += [(file, ["-std=c++20", f"-I{ROOT / 'src'}", f"-I{ROOT / 'include'}"]) for file in sorted(unbuilt)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda job: tidy(*job), jobs))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
