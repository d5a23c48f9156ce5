"""The page, from the command line to a browser."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

from moe_plugin.diagnostics.files import Finding, Layer, RoutingWriter
from moe_plugin_recipes.cli import main
from tests.recipes.report.records import layers, write

MARKUP = "<img src=x> $a^$ {{7*7}} &amp; 専門家"
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A killed recipe run with markup in its names, beside a bare monitor's folder with layers of two sizes."""
    folder = tmp_path_factory.mktemp("runs")
    shape = [Layer("$a^$<b>\x01", 8, 2, ranks=2, policy="rank", factor=1.0), *layers(2)]
    dropping = {"drop_rate": 0.05, "dropped": 50, "dropped_by_source": 200, "dropped_by_place": 25}
    alarm = Finding(50, MARKUP, "sustained_drops", MARKUP, "Raise it.")
    killed = write(folder / MARKUP / "routing", lambda _: dropping, shape=shape, findings=[alarm])
    for name in ("steps.bin", "requested.bin", "alarms.jsonl"):
        with open(killed / name, "ab") as file:
            file.write(b'{"s')
    (killed.parent / "metrics.jsonl").write_text('{"step": 1, "tokens_per_s": 5, "val_loss": null}\n{"step": 2, "to')
    bare = write(folder / "bare", steps=[10], shape=[Layer("a", 8, 2), Layer("b", 4, 2)])
    command = [sys.executable, "-m", "moe_plugin_recipes", "report", str(killed.parent), str(bare), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return killed.parent / "report.html", json.loads(done.stdout)


def test_the_verdicts_come_first_and_then_the_three_questions(report):
    path, printed = report
    assert printed["page"] == str(path)
    assert [(run["name"], run["status"]) for run in printed["runs"]] == [(MARKUP, "attention"), ("bare", "early")]
    page = path.read_text(encoding="utf-8")
    order = ["Needs attention: sustained drops", "Too early", "1. What did", "2. Which experts", "3. Did balance"]
    assert sorted(order, key=page.index) == order
    images = [base64.b64decode(data) for data in re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)]
    drawn = {text for image in images for text in ElementTree.fromstring(image).itertext()}
    titles = {"Imbalance against balance loss", "Drops by source rank", "Steps 1 to 30", "Tokens a second"}
    assert titles | {"Traffic in $a^$<b>?", "local balance"} <= drawn


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_every_chart_and_names_as_text(report, tmp_path):
    # The page allows no script, so another one frames it and reports on what the browser made of it.
    (tmp_path / "frame.html").write_text(
        f"""<meta charset=utf-8><iframe src="{report[0].as_uri()}" onload="const page = this.contentDocument;
        document.body.textContent = 'seen:' + encodeURIComponent(JSON.stringify({{
            widths: [...page.images].map(image => image.naturalWidth), figures: page.querySelectorAll('figure').length,
            name: page.querySelector('.run').innerText, verdict: page.querySelector('.verdict').innerText,
            fetched: this.contentWindow.performance.getEntriesByType('resource').length}}))"></iframe>"""
    )
    flags = CHROMIUM_FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "frame.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(unquote(re.search(r"seen:(%7B[^<]*)", dom)[1]))
    assert len(seen["widths"]) == seen["figures"] >= 10 and min(seen["widths"]) > 1000
    assert (seen["name"], seen["verdict"].count(MARKUP), seen["fetched"]) == (MARKUP, 3, 0)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("nowhere", "'nowhere' is not a folder"),
        ("empty", "holds no routing record"),
        ("started", "has no whole logging interval yet"),
        ("run empty", "holds no routing record"),
        ("run --output nowhere/page.html", "cannot be written"),
        ("run " * 11, "give at most 10"),
    ],
)
def test_nothing_to_report_is_one_line(arguments, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    RoutingWriter("started", layers())
    write("run", steps=[10])
    assert main(["report", *arguments.split()]) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert expected in line and not printed.out and not list(tmp_path.rglob("*report*"))
