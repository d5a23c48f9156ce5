"""Measures how often the alarm fires on healthy and on faulty routing: `make alarm-rates`.

None of these seeds was used to set a threshold. If one ever is, move `SEEDS` on.
"""

import sysconfig
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from moe_plugin import MoE, MoEConfig, Step
from moe_plugin.diagnostics import Monitor, read_routing
from tests.diagnostics import constructions

SEEDS, STEPS, HIDDEN, SEQUENCES, LENGTH = range(100, 110), 400, 32, 8, 32
SHAPES = [(8, 4, 1), (16, 15, 1), (64, 32, 1), (256, 16, 1), (8, 4, 2), (32, 24, 4), (64, 8, 4), (256, 128, 8)]
BY_LOSS = {"num_experts": 8, "top_k": 2, "balance": {"coeff": 0.01}}
BY_BIAS = {"num_experts": 16, "top_k": 4, "score": "sigmoid", "bias": {"rate": 0.003}}
FAULTS = {
    "dying_experts": BY_LOSS | {"num_experts": 16, "balance": {}},
    "sustained_drops": BY_LOSS | {"capacity": {"policy": "expert", "factor": 1.0, "max_tokens": SEQUENCES * LENGTH}},
    "oscillating_bias": BY_BIAS | {"bias": {"rate": 0.1}},
}


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.qkv, self.out, self.moe = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN), MoE(config)

    def forward(self, x):
        x = x + self.out(
            F.scaled_dot_product_attention(*self.qkv(F.rms_norm(x, [HIDDEN])).chunk(3, -1), is_causal=True)
        )
        return x + self.moe(F.rms_norm(x, [HIDDEN]))


def train(options, seed):
    """The record of a two-layer byte model that learns Python's standard library from scratch."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    text = torch.frombuffer(bytearray(b"".join(path.read_bytes() for path in sources)), dtype=torch.uint8)
    torch.manual_seed(seed)
    config = MoEConfig(HIDDEN, 16, shared_width=16, **options)
    model = nn.Sequential(nn.Embedding(256, HIDDEN), Block(config), Block(config), nn.Linear(HIDDEN, 256))
    nn.init.normal_(model[0].weight, std=0.02)
    optimizer, step = (
        torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True),
        Step(model),
    )
    with tempfile.TemporaryDirectory() as folder:
        monitor = Monitor(folder)
        monitor.attach(model)
        for number in range(1, STEPS + 1):
            optimizer.param_groups[0]["lr"] = 4e-3 * min(number / 20, 1.05 - number / STEPS)
            tokens = text[torch.randint(len(text) - LENGTH, (SEQUENCES, 1)) + torch.arange(LENGTH + 1)].long()
            step.begin()
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step.end()
            monitor.end_step(number, loss)
        monitor.close()
        return read_routing(folder)


def healthy_runs(seeds=SEEDS):
    for seed in seeds:
        record = train((BY_LOSS, BY_BIAS)[seed % 2], seed)
        detail = f"seed {seed}: loss {record['loss'][-1]:.2f}, imbalance up to {record['imbalance'].max():.1f}"
        yield "healthy training", bool(record.alarms), " ".join([detail, *(f.kind for f in record.alarms)])


def faulty_runs():
    for kind, options in FAULTS.items():
        steps = [finding.step for finding in train(options, SEEDS[0]).alarms if finding.kind == kind]
        yield f"training with {kind}", bool(steps), f"at step {steps[0]}" if steps else ""


def score_tables():
    def judge(tables, top_k):
        with tempfile.TemporaryDirectory() as folder:
            record = constructions.watch(folder, tables, top_k)
            first = next((f.step for f in record.alarms if f.kind == "gerrymandering"), None)
            return first, bool(record.alarms), record["imbalance"][:, 0]

    first = judge([constructions.six_tokens()] * 10, 1)[0]
    yield "Eq. 43", bool(first), f"at step {first}"
    for experts, active, top_k in SHAPES:
        first = judge((constructions.dead_experts(experts, active, top_k, seed=s) for s in range(10)), top_k)[0]
        yield "Eq. 50" if top_k == 1 else "Eq. 52", bool(first), f"N={experts} A={active} K={top_k}: at step {first}"
    for seed in SEEDS[:4]:
        intervals = 800 if seed == 100 else 60  # Table 20's drift took some 7,000 steps; the rest are faster.
        _, fired, imbalance = judge(constructions.table_20(seed, intervals, constructions.HEALTHY), 4)
        yield "Table 20, healthy", fired, f"imbalance {imbalance.mean():.2f}"
        first, _, imbalance = judge(constructions.table_20(seed, intervals, constructions.COLLAPSED), 4)
        at = (first or 0) // constructions.EVERY
        growth = imbalance[max(at - 3, 0) : at + 2].mean() / imbalance[: intervals // 5].mean()
        yield "Table 20, drift", bool(first), f"at {growth:.2f} times the first imbalance" if first else ""


def main():
    torch.set_num_threads(1)
    outcomes = {}
    for source in (healthy_runs, faulty_runs, score_tables):
        for name, fired, detail in source():
            outcomes.setdefault(name, []).append(fired)
            print(f"{name}: {'fired' if fired else 'quiet'}; {detail}", flush=True)
    for name, fired in outcomes.items():
        print(f"{name:32} fired in {sum(fired)} of {len(fired)}")


if __name__ == "__main__":
    main()
