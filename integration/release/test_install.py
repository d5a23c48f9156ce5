"""The package as a user gets it: installed outside the checkout, beside this environment's dependencies."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def wheel(folder):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    (built,) = folder.glob("*.whl")
    return built


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_installed_copy_trains_olmo_tiny(source, tmp_path):
    prefix, work = tmp_path / "environment", tmp_path / "a café"
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/python*/site-packages")
    # Python reads no .pth file in a folder that one names, so the checkout's editable install stays unseen.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    install = [*PIP, "--python", prefix / "bin/python", "install", "--ignore-installed", *OFFLINE, source(tmp_path)]
    subprocess.run(install, check=True)

    work.mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        command = [prefix / "bin" / program, *arguments]
        return subprocess.run(command, cwd=work, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert Path(run("python", "-c", "import moe_plugin; print(moe_plugin.__file__)")).is_relative_to(packages)
    run("moe-plugin", "train", "olmo-tiny", "train.steps=2", "train.validation_batches=1", "run_dir=run")
    first, second = map(json.loads, (work / "run/metrics.jsonl").read_text().splitlines())
    assert second["loss"] < first["loss"]
    run("moe-plugin", "report", "run")  # Its template is no Python file, so a wheel could lack it.
    assert (work / "run/report.html").exists()
