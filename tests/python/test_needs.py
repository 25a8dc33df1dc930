"""A skip that the run did not expect fails it."""

import sys

import pytest

from processes import run

SKIPS = {
    "named": "def test(): needs.skip('hub', 'offline')",
    "marked": "@pytest.mark.skipif(True, reason=needs.lacking('hub', 'offline'))\ndef test(): pass",
    "unnamed": "def test(): pytest.skip('no reason')",
    "module": "pytest.importorskip('a_missing_module')",
}


@pytest.mark.parametrize(
    ("skip", "allowed", "status"),
    [("named", "gpu,hub", 0), ("marked", "hub", 0), ("named", "gpu", 1), ("unnamed", "hub", 1), ("module", "hub", 1)],
)
def test_only_named_skips_pass(tmp_path, skip, allowed, status):
    (tmp_path / "test_skips.py").write_text(f"import needs, pytest\n{SKIPS[skip]}\n")
    (tmp_path / "test_passes.py").write_text("def test(): pass\n")
    command = [sys.executable, "-m", "pytest", "-p", "needs", f"--may-lack={allowed}"]
    result = run(command, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, PYTEST_ADDOPTS=None)
    assert "1 passed, 1 skipped" in result.stdout
    assert (result.returncode, "does not allow" in result.stdout) == (status, bool(status))
