"""`moe-plugin doctor`: what is installed, what `auto` would take here, and whether the layer computes correctly."""

import argparse
import json
from typing import Any


def add_doctor(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="show versions, devices and automatic choices, and check the numerics",
        description="Exits with 1 if a check fails. Under torchrun it also checks each dispatcher across the ranks.",
    )
    parser.add_argument("--json", action="store_true", help="print one object, and nothing else, to stdout")
    parser.set_defaults(run=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    from moe_plugin_recipes.doctor.examine import examine

    report, speaks = examine()
    if speaks:
        print(json.dumps(report, indent=2) if arguments.json else _text(report))
    return 0 if report["ok"] else 1


def _text(report: dict[str, Any]) -> str:
    sections = {
        "Versions": [(name, version or "not installed") for name, version in report["versions"].items()],
        "Devices": [(f"rank {d['rank']} {d['device']}", d["description"]) for d in report["devices"]],
        "Hosts": [(host["name"], host["state"]) for host in report["hosts"]],
        "What auto takes": [(path["case"], f"{path['takes']}: {path['why']}") for path in report["auto"]],
        "Against float64": [(check["name"], _verdict(check)) for check in report["checks"]],
    }
    lines = []
    for title, rows in sections.items():
        width = max(len(left) for left, _ in rows)
        lines += [title, *(f"  {left:{width}}  {right}" for left, right in rows)]
    return "\n".join([*lines, "All checks passed." if report["ok"] else "A check FAILED; do not train here."])


def _verdict(check: dict[str, Any]) -> str:
    found = check["fault"] or f"relative error {check['error']:.1e} in {check['worst']}, limit {check['limit']:g}"
    return f"{'ok' if check['ok'] else 'FAILED'}: {found}"
