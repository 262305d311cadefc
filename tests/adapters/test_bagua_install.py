"""Installing Bagua. `make test-bagua` runs its suite on what the command installs."""

import subprocess
import sys

import pytest

from commlayer_bagua import install
from tests.support.programs import ROOT, run, succeeds


def test_an_untested_python_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "version_info", (3, 14, 0))
    with pytest.raises(install.InstallError, match=r"tested on CPython 3\.10, 3\.11, 3\.12, 3\.13 only"):
        install.install(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.install
def test_the_download_is_checked_and_cached_and_a_failure_changes_nothing(tmp_path):
    succeeds(sys.executable, "-m", "venv", tmp_path / "env")
    python, cache = tmp_path / "env" / "bin" / "python", tmp_path / "cache"
    source = (ROOT / "backends" / "commlayer_bagua" / "install.py").read_text()
    (right := tmp_path / "right.py").write_text(source)
    (wrong := tmp_path / "wrong.py").write_text(source.replace(install.SHA256, "0" * 64))

    def installed():
        return subprocess.check_output([python, "-m", "pip", "freeze"], text=True)

    done = run(python, wrong, "--cache", cache)
    assert (done.returncode, "HASHES" in done.stderr, installed(), list(cache.iterdir())) == (1, True, "", [])

    (conflict := tmp_path / "constraints.txt").write_text("gorilla==0.3.0")
    done = run(python, right, "--cache", cache, env={"PIP_CONSTRAINT": str(conflict)})
    assert (done.returncode, "pip install failed" in done.stderr, installed()) == (1, True, "")

    (wheel,) = cache.iterdir()
    wheel.write_bytes(wheel.read_bytes()[:-1])
    succeeds(python, right, "--cache", cache, deadline=280)
    assert "bagua" in installed()
    succeeds(python, right, "--cache", cache, env={"PIP_NO_INDEX": "1"})
