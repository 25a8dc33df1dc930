"""What a test may need of its machine. A skip fails the run unless `--may-lack` names what was missing."""

import re

import pytest

NEEDS = {
    "datasets": "Hugging Face's datasets package",
    "digests": "a kind of processor whose reproducible results are stored",
    "embedders": "sentence-transformers, the reference for embeddings",
    "gpu": "an NVIDIA GPU",
    "hosts": "root, iproute2, OpenSSH, pdsh and Open MPI",
    "hub": "models from the Hugging Face hub",
    "library": "CMake, and the C++ library in build/dev",
    "peers": "the [peers] extra",
    "port": "port 8000, which the examples use",
    "samples": "published configs and checkpoints that DeepSpeed wrote, beside the repository",
    "simd": "a processor with several sets of kernels",
    "transformers": "a feature that only some releases of transformers have",
    "writers": "compressed-tensors, which writes quantised checkpoints",
}


def lacking(need, why):
    """A reason for `skipif`."""
    assert need in NEEDS, need
    return f"lacks {need}: {why}"


def skip(need, why):
    __tracebackhide__ = True
    pytest.skip(lacking(need, why))


def pytest_addoption(parser):
    kinds = "; ".join(f"{need}: {what}" for need, what in NEEDS.items())
    parser.addoption("--may-lack", default="", help=f"Lets tests skip for want of these, joined by commas. {kinds}")


def pytest_configure(config):
    allowed = set(config.getoption("may_lack").replace(",", " ").split())
    if unknown := allowed - NEEDS.keys():
        raise pytest.UsageError(f"--may-lack names {', '.join(sorted(unknown))}; use {', '.join(NEEDS)}")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(SkipCheck(allowed))


class SkipCheck:
    def __init__(self, allowed):
        self.allowed, self.unexpected = allowed, set()

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if not (found := re.match(r"lacks (\w+): ", reason)) or found[1] not in self.allowed:
                self.unexpected.add(reason)

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session):
        if self.unexpected and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for reason in sorted(self.unexpected):
            terminalreporter.write_line(f"FAILED, since --may-lack does not allow this skip: {reason}", red=True)
