"""The monitor on one rank, against the raw routes."""

import math
import time
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moe_plugin import ConfigError, MoE, MoEConfig, Step
from moe_plugin.diagnostics import Monitor, queue, read_routing
from moe_plugin.diagnostics.batch import batch_metrics
from moe_plugin.diagnostics.names import TERMS
from tests import oracle
from tests.diagnostics import constructions, reference

EXPERTS, TOP_K, LENGTH, WIDTHS = 8, 2, 20, (6, 4, 1)
CAPACITY = {"policy": "expert", "factor": 0.6, "max_tokens": 2 * LENGTH}


def layer(scope="local", **options):
    torch.manual_seed(0)
    settings = {"balance": {"scope": scope, "coeff": 0.1}, "bias": {"rate": 0.05}, "capacity": CAPACITY} | options
    moe = MoE(MoEConfig(8, 6, EXPERTS, TOP_K, 4, **settings))
    moe.router.weight.data.normal_(std=0.5)
    moe.router.balancer.bias[-1] = -9  # A dead expert that still has soft mass.
    return moe


def inputs(step, microbatch):
    generator = torch.Generator().manual_seed(10 * step + microbatch)
    x, chance = torch.randn(2, LENGTH, 8, generator=generator), torch.rand(2, 2, LENGTH, generator=generator)
    padding = (chance[0] > 0.8) | ((step, microbatch) == (2, 1))
    return x.requires_grad_(), {"padding_mask": padding, "document_ids": (chance[1] > 0.85).cumsum(1)}


def raw_routes(moe, step, microbatch):
    """Selection by the oracle, and Eq. 25's limit in token order."""
    x, masks = inputs(step, microbatch)
    chosen = oracle.select(
        x.detach().flatten(0, 1) @ moe.router.weight.detach().T, TOP_K, bias=moe.router.balancer.bias
    )
    queues = [0] * EXPERTS
    for t in (~masks["padding_mask"].flatten()).nonzero().flatten().tolist():
        experts = chosen.experts[t].tolist()
        for expert in experts:
            queues[expert] += 1
        document = t // LENGTH * LENGTH + int(masks["document_ids"].flatten()[t])
        routes = chosen.scores[t].numpy(), experts, (TOP_K * chosen.probs[t]).tolist(), [queues[e] > 6 for e in experts]
        yield reference.Token(*routes, step, microbatch, document, t % LENGTH / LENGTH)


def train(moe, monitor=None, steps=5, call=lambda moe, x, masks: moe(x, **masks)):
    driver, run, biases = Step(moe), [], [moe.router.balancer.bias.double().numpy()]
    optimizer = torch.optim.SGD(moe.parameters(), lr=0.1)
    for step in range(1, steps + 1):
        driver.begin(3)
        window = [inputs(step, microbatch) for microbatch in range(3)]
        run += [token for microbatch in range(3) for token in raw_routes(moe, step, microbatch)]
        if driver.needs_prepass:
            with driver.prepass():
                for x, masks in window:
                    moe(x, **masks)
        for loss in [
            call(moe, x, masks).square().sum() for x, masks in window
        ]:  # Forwards run ahead, as in a pipeline.
            loss.backward()
        moe(window[0][0])  # Neither a stray forward nor an evaluation with gradients may count.
        torch.autograd.grad(moe.eval()(window[0][0]).sum(), window[0][0])
        moe.train()
        optimizer.step()
        optimizer.zero_grad()
        driver.end()
        biases.append(moe.router.balancer.bias.double().numpy())
        if monitor:
            monitor.end_step(step, loss=float(step))
    return run, np.array(biases)


@pytest.mark.parametrize(("scope", "reentrant"), [*zip(oracle.SCOPES, [None, True, False] * 2, strict=True)])
def test_every_metric_equals_the_raw_routes(tmp_path, monkeypatch, scope, reentrant):
    def call(moe, x, masks):
        run = lambda x: moe(x, **masks)  # noqa: E731
        return run(x) if reentrant is None else checkpoint(run, x, use_reentrant=reentrant)

    monkeypatch.setattr(queue, "WAITING_BYTES", 60_000)  # The queues also settle within an interval.
    moe, monitor = layer(scope), Monitor(tmp_path, every=3)
    monitor.attach(moe)
    run, biases = train(moe, monitor, call=call)
    monitor.close()
    record = read_routing(tmp_path)
    assert record["steps"].tolist() == [3, 5] and record["loss"].tolist() == [2, 4.5] and len(record.samples) == 2
    assert record["tokens_losing_all"].min() > 0 and record["dead_mass"].min() > 0
    reference.check(record, 0, run, biases, scope, WIDTHS, rows=6 * EXPERTS)


def test_the_objective_is_split_into_its_terms(tmp_path):
    balance = {"scope": "exact_global", "coeff": 0.1, "extra": [{"scope": "instance", "coeff": 0.3}]}
    moe, monitor, z = layer(balance=balance, z_loss_coeff=0.01), Monitor(tmp_path, every=9), []
    monitor.attach(moe)
    for x, masks in (inputs(1, microbatch) for microbatch in range(3)):
        z.append((x @ moe.router.weight.T).logsumexp(-1)[~masks["padding_mask"]].square().mean().item())
    run, _ = train(moe, monitor, steps=1)
    monitor.add_loss(0.25, term="other")
    by_document = [
        np.mean([1 + reference.of_batch(part)["centred_product"] for part in reference.grouped(tokens, "document")])
        for tokens in reference.grouped(run, "microbatch")
    ]
    whole = 1 + reference.of_batch(run)["centred_product"]
    terms = {"task": 1, "other": 0.25, "exact_global": 0.1 * whole, "instance": 0.3 * np.mean(by_document)}
    terms["z"] = 0.01 * np.mean(z)
    logged = {name[10:]: value for name, value in monitor.close().scalars().items() if name.startswith("objective/")}
    assert logged == pytest.approx(terms | {"total": sum(terms.values())}, rel=1e-5)
    assert read_routing(tmp_path)["losses"][0, 0, TERMS.index("exact_global")] == pytest.approx(whole)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names += [str(function)] * (not function.is_view)  # A view launches nothing.
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("options", [{}, {"balance": {}, "bias": {}}])
def test_watching_changes_no_bit(tmp_path, options):
    plain, watched, monitor = layer("instance", **options), layer("instance", **options), Monitor(tmp_path, every=2)
    monitor.attach(watched)
    train(plain, steps=2)
    train(watched, monitor, steps=2)
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_the_monitor_reads_nothing_back_between_logs_and_leaves_no_work_behind(tmp_path):
    def operations(moe, monitor=None, step=0):
        (x, masks), driver = inputs(1, 0), Step(moe)
        moe.zero_grad()
        with Operations() as seen:
            driver.begin()
            moe(x, **masks).sum().backward()
            driver.end()
            if monitor:
                monitor.end_step(step, x.detach().sum())
        return seen.names

    def reads(names):
        return [name for name in names if any(w in name for w in ("_local_scalar", "nonzero", "bincount", "unique"))]

    moe, monitor = layer("instance"), Monitor(tmp_path, every=9)
    plain = [operations(moe) for _ in range(2)][1]
    monitor.attach(moe)
    watched = [operations(moe, monitor, step) for step in (1, 2)][1]
    assert len(watched) > len(plain) and reads(watched) == reads(plain)
    monitor.close()
    assert operations(moe) == plain


def test_more_layers_and_microbatches_add_no_operation_between_logs(tmp_path):
    def operations(layers, microbatches, watched):
        model = torch.nn.Sequential(*(layer(bias={}) for _ in range(layers)))
        driver, monitor = Step(model), Monitor(tmp_path, every=9)
        if watched:
            monitor.attach(model)
        for _ in range(2):
            with Operations() as seen:
                driver.begin(microbatches)
                for microbatch in range(microbatches):
                    model(inputs(1, microbatch)[0]).sum().backward()
                driver.end()
        return Counter(seen.names)

    added = operations(3, 4, watched=True) - operations(3, 4, watched=False)
    # Each layer's sums join those of the step's own reduction. The router keeps no scores, so they are rebuilt.
    assert added == {"aten._softmax.default": 3 * 4}


def test_layers_that_share_the_arithmetic_keep_their_own_counts(tmp_path):
    model, monitor = torch.nn.ModuleList([layer(), layer(), MoE(MoEConfig(8, 6, 4, TOP_K))]), Monitor(tmp_path, every=9)
    model[1].router.weight.data.neg_()
    monitor.attach(model)
    driver, runs, biases = Step(model), [[], []], [model[0].router.balancer.bias.double().numpy()]
    driver.begin(3)
    for microbatch in range(3):
        x, masks = inputs(1, microbatch)
        for moe, run in zip(model[:2], runs, strict=True):
            run += raw_routes(moe, 1, microbatch)
        sum(moe(x, **masks).sum() for moe in model).backward()
    driver.end()
    monitor.end_step(1)
    assert monitor.close()["requested"][2].sum() == TOP_K * len(runs[0])
    for index, run in enumerate(runs):
        moved = np.array([*biases, model[index].router.balancer.bias.double().numpy()])
        reference.check(read_routing(tmp_path), index, run, moved, "local", WIDTHS, rows=6 * EXPERTS)


@pytest.mark.slow
def test_a_compiled_layer_is_counted_alike(tmp_path):
    moe, monitor = layer(), Monitor(tmp_path, every=2)
    monitor.attach(moe)
    compiled = torch.compile(moe, backend="aot_eager")
    run, biases = train(moe, monitor, steps=2, call=lambda _, x, masks: compiled(x, **masks))
    reference.check(read_routing(tmp_path), 0, run, biases, "local", WIDTHS, rows=6 * EXPERTS)


def test_a_frozen_layer_that_no_step_drives_is_counted(tmp_path):
    moe, monitor = layer(balance={}, bias={}), Monitor(tmp_path, every=1)
    moe.router.requires_grad_(False)
    monitor.attach(moe)
    x, masks = inputs(1, 0)
    moe(x.detach(), **masks).sum().backward()
    assert monitor.end_step(1)["requested"][0].tolist() == reference.counts(raw_routes(moe, 1, 0), EXPERTS).tolist()
    assert math.isnan(monitor.end_step(2)["imbalance"][0]), "an interval with no tokens measures nothing"


def test_time_goes_to_the_phase_that_spends_it(tmp_path):
    moe, monitor = layer(balance={}, bias={}), Monitor(tmp_path, every=1)
    monitor.attach(moe)
    moe(inputs(1, 0)[0]).sum().backward()  # The step's last forward is the one that counts.
    moe.experts.register_forward_pre_hook(lambda *_: time.sleep(0.02))
    moe.shared.register_forward_pre_hook(lambda *_: time.sleep(0.3))
    moe.transport.admission.register_forward_pre_hook(lambda *_: time.sleep(0.04))
    moe(inputs(1, 0)[0]).sum().backward()
    interval = monitor.end_step(1)
    assert 20 <= interval["expert_ms"][0] < 300 and 40 <= interval["dispatch_ms"][0] < 300


def test_the_constructions_have_their_published_values():
    scores = constructions.six_tokens()
    metrics = batch_metrics(scores, scores.argmax(1, keepdim=True))
    expected = {"centred_product": -1 / 15, "imbalance": 4 / 3, "margin": 2.8 / 6, "sum_p2": 1, "cv": 1 / 3}
    assert {name: metrics[name].item() for name in expected} == pytest.approx(expected)
    scores = constructions.dead_experts(64, 16, 4, epsilon=1e-6)
    experts = scores.topk(4).indices
    metrics = batch_metrics(torch.cat([scores, scores * math.nan]), torch.cat([experts, -1 + 0 * experts]))
    expected = {"centred_product": 256 / (16 * 52) - 1, "never_selected": 48, "never_selected_mass": 48 / 52}
    assert {name: metrics[name].item() for name in expected} == pytest.approx(expected, abs=2e-3)


def test_misuse_is_refused(tmp_path):
    moe, monitor = layer(), Monitor(tmp_path / "file" / "routing")
    monitor.attach(moe)
    with pytest.raises(ConfigError, match="already has a monitor"):
        Monitor(tmp_path).attach(moe)
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="cannot be written"):
        monitor.open()
    with pytest.raises(ConfigError, match="Did you mean other"):
        monitor.add_loss(1.0, term="others")
    with pytest.raises(ConfigError, match="no MoE layer"):
        Monitor(tmp_path).open()
    with pytest.raises(ConfigError, match=r"Did you mean alarm\.patience"):
        Monitor(tmp_path, patience=3)
