"""Gathers the doctor's report. Version 1 of its JSON is the mapping that `examine` returns."""

import contextlib
import datetime
import importlib.metadata
import importlib.util
import logging
import os
import platform
import sys
from typing import Any

import torch
import torch.distributed as dist

from moe_plugin import MoEConfig
from moe_plugin.backend import choose_experts
from moe_plugin.dispatch.choice import choose_dispatcher
from moe_plugin.dispatch.placement import locate
from moe_plugin.groups import Group, gathered_objects, group_rank, group_size
from moe_plugin_kernels.candidates import against_triton
from moe_plugin_recipes.doctor.check import check_layer
from moe_plugin_recipes.plan.dispatch import PlannedSetup

PACKAGES = ("moe-plugin", "torch", "triton", "megatron-core", "lightning", "transformer-engine")
# The layer for which dispatchers are shown, as in Qwen3-30B-A3B.
EXPERTS, TOP_K, TOKENS, FACTOR = 128, 8, 4096, 1.25


def examine() -> tuple[dict[str, Any], bool]:
    """The report, and whether this rank is the one to print it."""
    logging.getLogger("moe_plugin").setLevel(logging.ERROR)  # The report says what the layer's notices would.
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Some libraries print as they load.
        devices = _own_devices()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            backend = "nccl" if devices[0].type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=datetime.timedelta(minutes=5))
            stack.callback(dist.destroy_process_group)
        group = dist.group.WORLD if dist.is_initialized() and dist.get_world_size() > 1 else None
        described = [{"rank": group_rank(group), "device": str(d), "description": _describe(d)} for d in devices]
        hosts, checks = _worst(gathered_objects(_hosts(), group)), _checks(devices, group)
        report = {
            "version": 1,
            "ok": all(each["ok"] for each in (*checks, *hosts)),
            "versions": _versions(),
            "devices": [device for part in gathered_objects(described, group) for device in part],
            "hosts": hosts,
            "auto": _automatic(devices, group),
            "checks": checks,
        }
        return report, group_rank(group) == 0


def _own_devices() -> list[torch.device]:
    if not torch.cuda.is_available():
        return [torch.device("cpu")]
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    alone = "LOCAL_RANK" not in os.environ and not dist.is_initialized()
    indices = range(torch.cuda.device_count()) if alone else [torch.cuda.current_device()]
    return [torch.device("cuda", index) for index in indices]


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        why = "PyTorch sees no GPU" if torch.version.cuda else "this build of PyTorch has no CUDA"
        return f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores; {why}"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, {card.total_memory / 2**30:.0f} GiB, compute capability {card.major}.{card.minor}"


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()} | dict.fromkeys(PACKAGES)
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None
    return versions | {"cuda": torch.version.cuda, "nccl": nccl}


def _hosts() -> list[dict[str, Any]]:
    """An installed package can still fail to load, as one built against another PyTorch does."""
    hosts = []
    for name, module in (
        ("Transformer Engine", "transformer_engine.pytorch"),
        ("Megatron-Core", "moe_plugin.megatron"),
    ):
        host = {"name": name, "ok": True, "state": "loads"}
        try:
            if importlib.util.find_spec(module.partition(".")[0]) is None:
                host["state"] = "not installed, so there is no FP8, and Megatron uses its own attention"
            else:
                importlib.import_module(module)
        except Exception as error:
            host |= {"ok": False, "state": f"FAILED to load: {type(error).__name__}: {error}"}
        hosts.append(host)
    trainer = hosts[-1]["ok"] and importlib.import_module("moe_plugin.megatron.compat.versions").has_trainer()
    state = "found" if trainer else "not found; moe-plugin launch needs that of Megatron-Core 0.21"
    return [*hosts, {"name": "Megatron's trainer", "ok": True, "state": state}]


def _worst(by_rank: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Each host as the first rank on which it fails has it, since nodes can differ."""
    worst = []
    for states in zip(*by_rank, strict=True):
        rank = next((rank for rank, host in enumerate(states) if not host["ok"]), 0)
        worst.append(states[rank] | {"state": f"on rank {rank}, {states[rank]['state']}"} if rank else states[0])
    return worst


def _automatic(devices: list[torch.device], group: Group) -> list[dict[str, str]]:
    paths, on_gpu = [], devices[0].type == "cuda"
    for activation in ("swiglu", "squared_relu"):
        config = MoEConfig(16, 16, EXPERTS, TOP_K, activation=activation)
        takes, why = choose_experts(config, torch.empty(0, dtype=torch.bfloat16, device=devices[0]))
        paths.append({"case": f"experts, bf16 {activation}, an untuned shape", "takes": takes, "why": why})
    ranks = max(len(devices), group_size(group))
    if group is not None:
        peers = locate(group).peer_access
    else:
        peers = on_gpu and all(a == b or torch.cuda.can_device_access_peer(a, b) for a in devices for b in devices)
    cases: list[tuple[str, int, int | None]] = [("one expert rank", 1, None)]
    if ranks > 1:
        cases.append((f"{ranks} expert ranks, dropless", ranks, None))
        cases.append((f"{ranks} expert ranks, rank capacity {FACTOR}", ranks, int(FACTOR * TOKENS * TOP_K)))
    for case, count, budget in cases:
        setup = PlannedSetup(None, EXPERTS, TOP_K, TOKENS, budget, "torch", ranks=count)
        name, why = choose_dispatcher(setup, on_gpu, peers)
        paths.append({"case": f"dispatcher, top-{TOP_K} of {EXPERTS}, {case}", "takes": name, "why": why})
    return paths


def _checks(devices: list[torch.device], group: Group) -> list[dict[str, Any]]:
    dispatchers = ["local"]
    if group is not None:
        place = locate(group)
        shares_memory = place.peer_access if devices[0].type == "cuda" else len(set(place.nodes)) == 1
        dispatchers = ["alltoall", "allgather"] + ["rowwise"] * shares_memory
    # `auto` takes the Triton experts only for a tuned shape, which this one is not.
    triton = all(gathered_objects(not any(against_triton(device, torch.bfloat16) for device in devices), group))
    return [
        check_layer(device, dtype, dispatcher, experts, group)
        for device in devices
        for dtype in (torch.float32, torch.bfloat16)
        for dispatcher in dispatchers
        for experts in ["auto"] + ["triton"] * (dispatcher == dispatchers[0] and triton)
    ]
