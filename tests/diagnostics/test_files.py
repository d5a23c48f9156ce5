"""The routing files through a kill, a resume and a failing disk."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from moe_plugin import ConfigError
from moe_plugin.diagnostics import Monitor, read_routing
from moe_plugin.diagnostics.files import Finding, Layer, RoutingWriter
from tests.diagnostics.constructions import scripted

LAYERS = [Layer("a", 4, 2, ranks=2), Layer("b", 2, 1)]


def append(writer, *steps):
    for step in steps:
        rows = {name: np.full(kind.shape, step, kind.base) for name, kind in writer.types.items()}
        writer.append(
            rows | {"samples": np.full(2, step, writer.types["samples"])}, [Finding(step, "a", "k", "e", "a")]
        )


def assert_holds(folder, *steps):
    record = read_routing(folder)
    for name, rows in record.arrays.items():
        assert [set(row.flat) for row in rows] == [{step} for step in steps], name
    assert record.samples["kept"][:, 1, 3].tolist() == [step for step in steps for _ in range(2)]
    assert tuple(finding.step for finding in record.alarms) == steps


def test_a_kill_in_any_file_loses_only_the_interval_being_written(tmp_path):
    writer = RoutingWriter(tmp_path, LAYERS)
    assert_holds(tmp_path)
    append(writer, 10, 20)
    order = [tmp_path / name for name in ("alarms.jsonl", *(f"{name}.bin" for name in writer.types))]
    before = [path.read_bytes() for path in order]
    for torn in range(len(order)):
        append(writer, 30)
        order[torn].write_bytes(order[torn].read_bytes()[:-3])
        for path, content in list(zip(order, before, strict=True))[torn + 1 :]:
            path.write_bytes(content)
        assert_holds(tmp_path, 10, 20)
        writer = RoutingWriter(tmp_path, LAYERS, 30)
        assert [path.read_bytes() for path in order] == before


def test_a_resume_cuts_back_and_other_settings_start_anew(tmp_path):
    append(RoutingWriter(tmp_path, LAYERS), 10, 20, 30)
    append(RoutingWriter(tmp_path, LAYERS, 25), 31, 40)
    assert_holds(tmp_path, 10, 20, 31, 40)
    append(RoutingWriter(tmp_path, [Layer("a", 4, 2, ranks=4)], 31), 41)
    assert_holds(tmp_path, 41)
    assert_holds(tmp_path / "until-step-31", 10, 20, 31)
    RoutingWriter(tmp_path, [Layer("a", 4, 2, ranks=4)])
    assert_holds(tmp_path)
    assert_holds(tmp_path / "until-step-41", 41)


def test_a_crash_that_leaves_zeros_or_a_blank_line_loses_no_history(tmp_path):
    append(RoutingWriter(tmp_path, LAYERS), 10, 20, 30)
    (tmp_path / "steps.bin").write_bytes((tmp_path / "steps.bin").read_bytes()[:-8] + bytes(8))
    (tmp_path / "alarms.jsonl").write_text("\n" + (tmp_path / "alarms.jsonl").read_text())
    append(RoutingWriter(tmp_path, LAYERS, 30), 40)
    assert_holds(tmp_path, 10, 20, 40)


@pytest.mark.parametrize(("name", "content"), [("header.json", ""), ("alarms.jsonl", "{\n"), ("traffic.bin", None)])
def test_damaged_files_are_kept_and_do_not_block_a_resume(name, content, tmp_path):
    append(RoutingWriter(tmp_path, LAYERS), 10, 20)
    before = (tmp_path / "requested.bin").read_bytes()
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_text(content)
    append(RoutingWriter(tmp_path, LAYERS, 20), 30)
    assert_holds(tmp_path, 30)
    assert (tmp_path / "damaged-1" / "requested.bin").read_bytes() == before


def test_a_failed_write_does_not_end_the_run(tmp_path, caplog):
    moe, monitor, file = scripted(4, 2), Monitor(tmp_path, every=1), tmp_path / "traffic.bin"
    monitor.attach(moe)
    for step in (1, 2, 3):
        if step == 2:
            file.rename(tmp_path / "aside")
            file.mkdir()
        if step == 3:
            file.rmdir()
            (tmp_path / "aside").rename(file)
        moe(torch.randn(step, 4)).sum().backward()
        monitor.end_step(step)
    record = read_routing(tmp_path)
    assert "step 2 were not written" in caplog.text
    assert record["steps"].tolist() == [1, 3] and record["requested"].sum((1, 2)).tolist() == [2, 6]


def test_reading_needs_no_pytorch_and_refuses_other_files(tmp_path):
    append(RoutingWriter(tmp_path / "routing", LAYERS), 10)
    script = (
        "import sys, moe_plugin.diagnostics as d; assert d.read_routing(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    whole = (tmp_path / "routing" / "header.json").read_text()
    damaged = ["[", '{"version": 1, "layers": [], "metrics": ["cv"]}']
    damaged += [whole.replace('"top_k": ', f'"top_k": {sign}') for sign in ("-", "0.")]
    for header, message in [('{"version": 2}', "version 2"), *((text, "not a routing header") for text in damaged)]:
        (tmp_path / "routing" / "header.json").write_text(header)
        with pytest.raises(ConfigError, match=message):
            read_routing(tmp_path)
    with pytest.raises(ConfigError, match="no routing record"):
        read_routing(tmp_path / "absent")
