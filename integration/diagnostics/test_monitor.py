"""The monitor on four ranks: ours and stock layers in Megatron's schedule, then a recipe."""

import itertools
import json
import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.tensorboard import SummaryWriter

from integration.megatron.models import (
    EXPERTS,
    LENGTH,
    SHARED,
    TOP_K,
    WIDTH,
    case,
    gpt,
    megatron_config,
    seed,
    start,
)
from integration.megatron.parity import RECOMPUTE, balanced, capacity, plugin_config
from integration.megatron.training import distributed, make_batch, run_schedule
from integration.ranks import run_ranks
from integration.recipes import runs
from moe_plugin import ConfigError
from moe_plugin.balancing.balancer import Phase
from moe_plugin.compat import in_backward
from moe_plugin.diagnostics import read_routing
from moe_plugin.diagnostics.names import TERMS
from moe_plugin.megatron import RoutingWatch, with_prepass
from moe_plugin.megatron.compat.versions import MOE_SEES_PACKING
from moe_plugin.megatron.modules.router import PluginRouter
from tests import oracle
from tests.diagnostics import reference

STEPS, MICROBATCHES = 3, 2
SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
DENSE_STAGE = {"moe_layer_freq": [0, 1]}
# Megatron's loss tracker keeps the size of the process's first model, so this one stays out of it.
FOUR_LAYERS = {"num_layers": 4, "moe_layer_freq": [1, 0, 1, 1], "moe_router_load_balancing_type": "none"}
LIMIT = {"moe_expert_capacity_factor": 0.7}
# layout; scope; our layer's capacity policy or dispatcher, or None for stock; Megatron's settings
CASES = [
    ({"pipeline": 2, "expert": 2}, "exact_global", "expert", DENSE_STAGE),
    ({"tensor": 2, "expert": 2}, "instance", "rank", RECOMPUTE["moe"]),
    (
        {"pipeline": 2, "expert": 2},
        "local",
        None,
        SIGMOID | LIMIT | DENSE_STAGE | {"moe_router_bias_update_rate": 0.05},
    ),
]
FURTHER_CASES = [
    ({"expert": 4}, "local", "rank", RECOMPUTE["uniform"]),
    ({"context": 2, "expert": 2}, "online_global", "megatron", LIMIT),
    ({"pipeline": 2, "chunks": 2, "expert": 2}, "synchronized", "dropless", FOUR_LAYERS),
    ({"tensor": 2, "expert": 2}, "microbatch", None, {"moe_aux_loss_coeff": 0.1} | RECOMPUTE["uniform"]),
]


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.namespace == "c10d"
        return function(*args, **kwargs or {})


class RawRoutes:
    """One layer's tokens on this rank. The oracle selects; only the verdict of capacity is the layer's."""

    def __init__(self, layer, score, gain):
        self.layer, self.score, self.gain = layer, score, gain
        self.tokens, self.biases, self.batch, self.forwards = [], [self.bias], None, Counter()
        layer.router.register_forward_hook(self.routed)
        if getattr(layer, "transport", None):
            layer.transport.admission.register_forward_hook(self.admitted)

    @property
    def bias(self):
        router = self.layer.router
        bias = router.balancer.bias if isinstance(router, PluginRouter) else router.expert_bias
        return torch.zeros(EXPERTS).double() if bias is None else bias.double()

    def routed(self, router, arguments, output):
        self.real = not in_backward() and not (hasattr(router, "balancer") and router.balancer.phase is Phase.PREPASS)
        if self.real:
            logits = arguments[0].detach().flatten(0, 1).double() @ router.weight.detach().double().T
            self.chosen = oracle.select(logits, TOP_K, self.score, self.bias)
            if output[1].dtype == torch.bool:
                self.note(~output[1].gather(1, self.chosen.experts))

    def admitted(self, _, __, kept):
        if self.real:
            width = parallel_state.get_expert_tensor_parallel_group()
            self.note(kept.lost.chunk(width.size())[width.rank()])

    def note(self, lost):
        state, chosen, step = parallel_state, self.chosen, len(self.biases)
        tensor, context = state.get_tensor_model_parallel_group(), state.get_context_parallel_group()
        places = self.batch.places(context.rank(), context.size()).chunk(tensor.size())[tensor.rank()].tolist()
        microbatch, replica = self.forwards[step], state.get_data_parallel_rank()
        self.forwards[step] += 1
        who = dist.get_rank(), replica, state.get_expert_data_parallel_rank(), state.get_expert_model_parallel_rank()
        for t, (place, column) in enumerate((place, column) for place in places for column in range(2)):
            if self.batch.padding is None or not self.batch.padding[microbatch, replica, column, place]:
                routes = chosen.experts[t].tolist(), (self.gain * chosen.probs[t]).tolist(), lost[t].tolist()
                where = step, microbatch, column, place / LENGTH
                self.tokens.append(reference.Token(chosen.scores[t].numpy(), *routes, *where, *who))


def build(scope, kind, settings):
    seed(0)
    options = None
    if kind:
        limits = {"dispatcher": kind} if kind == "megatron" else {"capacity": capacity(kind, padded=True)}
        options = plugin_config(balance=balanced(scope), bias={"rate": 0.05}, **limits)
    return gpt(megatron_config(**settings), options, attention=False), options


def one_case(folder, layout, scope, kind, settings):
    (chunks, options), (twins, _) = build(scope, kind, settings), build(scope, kind, settings)
    score = "softmax" if kind else "sigmoid" if "moe_router_score_function" in settings else "topk_softmax"
    layers = [layer for chunk in chunks for layer in chunk.decoder.layers if layer.is_moe_layer]
    raw = {f"layers.{x.layer_number - 1}": RawRoutes(x.mlp, score, TOP_K if kind else 1) for x in layers}
    writer = SummaryWriter(folder / "board") if dist.get_rank() == 3 else None
    watch = RoutingWatch(folder, writer=writer, every=2)
    for chunk in chunks:
        watch.attach(chunk)
    model, unwatched, losses = distributed(chunks), distributed(twins), defaultdict(list)
    # In the versions whose MoE layer sees no packing, stock's bias fails on a padding mask.
    padded = bool(kind) or (score == "sigmoid" and MOE_SEES_PACKING)
    for step in range(1, STEPS + 1):
        batch = make_batch(MICROBATCHES, padded=padded, prompts=True, seed=step)
        for routes in raw.values():
            routes.batch = batch
        counting = Collectives() if kind and step == 2 else None
        with counting or torch.enable_grad():
            losses[step] = [part[part != 0] for part in run_schedule(model, batch, with_prepass)]
        for routes in raw.values():
            routes.biases.append(routes.bias)
        if step <= 2:
            with Collectives() if counting else torch.enable_grad() as plain:
                run_schedule(unwatched, batch, with_prepass)
            for watched, twin in zip(chunks, twins, strict=True):
                assert watched.state_dict().keys() == twin.state_dict().keys()
                pairs = zip(watched.parameters(), twin.parameters(), strict=True)
                assert all(torch.equal(a.main_grad, b.main_grad) for a, b in pairs)
            assert not counting or kind == "megatron" or counting.count == plain.count + 1, "one reduction an interval"
    watch.close()
    if writer:
        writer.close()
    everyone = [None] * 4
    dist.all_gather_object(everyone, ({name: (x.tokens, x.biases) for name, x in raw.items()}, dict(losses)))
    if dist.get_rank() == 0:
        compare(folder, everyone, layout, scope, options)


def compare(folder, everyone, layout, scope, options):
    record, ranks, rows = read_routing(folder), layout["expert"], None
    if options and (limit := options.capacity).policy != "dropless":
        routes, sharing = TOP_K * limit.max_tokens * layout.get("tensor", 1), EXPERTS // ranks
        sharing = sharing if limit.policy == "expert" else 1
        rows = math.ceil(limit.factor * routes / sharing) * sharing
    assert [layer.name for layer in record.layers] == sorted({name for raw, _ in everyone for name in raw})
    assert record["steps"].tolist() == [2, 3] and len(record.samples) > 0
    for index, layer in enumerate(record.layers):
        held = [raw[layer.name] for raw, _ in everyone if layer.name in raw]
        run, biases = [token for tokens, _ in held for token in tokens], torch.stack(held[0][1]).numpy()
        reference.check(record, index, run, biases, scope, (WIDTH, SHARED, 1), ranks, rows)
        assert record["dropped"][:, index].any() == (layer.policy != "dropless")
    if scope in ("exact_global", "microbatch"):  # Their batches weigh alike in the loss and in the metric.
        np.testing.assert_allclose(record["losses"][..., TERMS.index(scope)], 1 + record["centred_product"], rtol=1e-5)
    task = torch.cat([part for _, losses in everyone for step in (1, 2) for part in losses[step]]).mean()
    assert record["loss"][0] == pytest.approx(task.item())
    logged = EventAccumulator(str(folder / "board")).Reload().Scalars("routing/imbalance_worst")
    assert [(x.step, x.value) for x in logged] == list(zip([2, 3], record["imbalance_worst"].max(1), strict=True))


def each_case(folder, cases):
    for layout, alike in itertools.groupby(sorted(cases, key=str), lambda arguments: arguments[0]):
        start(**layout)
        for arguments in alike:
            with case(arguments):
                one_case(folder / str(cases.index(arguments)), *arguments)


def test_every_metric_on_four_ranks(tmp_path):
    run_ranks(4, each_case, tmp_path, CASES)


@pytest.mark.slow
def test_every_metric_in_further_layouts(tmp_path):
    run_ranks(4, each_case, tmp_path, FURTHER_CASES)


def predictions_and_refusals(folder):
    start()
    (model,) = gpt(megatron_config(mtp_num_layers=2, mtp_loss_scaling_factor=0.3))
    watch, seen, compute = RoutingWatch(folder, every=2), [], model.compute_language_model_loss

    def record(labels, logits):
        seen.append(F.cross_entropy(logits.detach().permute(1, 2, 0).double(), labels, reduction="none"))
        return compute(labels, logits)

    model.compute_language_model_loss = record
    watch.attach(model)
    wrapped = distributed([model])
    for step in (1, 2):
        run_schedule(wrapped, make_batch(MICROBATCHES, seed=step))
    # Each forward computes depths 1 and 2, whose last 1 and 2 places have no target, and then the task's loss.
    depths = [torch.stack(seen[depth - 1 :: 3])[..., :-depth].mean().item() for depth in (1, 2)]
    found = read_routing(folder)
    assert found["mtp_loss"].tolist() == pytest.approx([0.3 * np.mean(depths)], rel=1e-5)
    assert found["loss"].tolist() == pytest.approx([torch.stack(seen[2::3]).mean().item()], rel=1e-5)
    tracker = MTPLossLoggingHelper.tracker
    assert (tracker.get("loss_values", tracker.get("values")) / 4).tolist() == pytest.approx(depths, rel=1e-5)

    with pytest.raises(ConfigError, match="already has a monitor"):
        RoutingWatch(folder).attach(model)
    watch.close()


def test_a_stock_models_prediction_loss_is_logged_and_a_second_monitor_is_refused(tmp_path):
    run_ranks(1, predictions_and_refusals, tmp_path)


def stop_and_resume(folder):
    settings = (
        "parallel.pipeline=2 parallel.expert=2 model.dense_layers=1 moe.capacity.policy=rank moe.capacity.factor=0.5 "
        "monitor.every=2 monitor.alarm.patience=2 monitor.alarm.warmup=0 monitor.checkpoint=true monitor.stop=true"
    )
    arguments = runs.command(folder, settings)
    runs.train_here(arguments)
    assert [row["step"] for row in runs.metrics(folder)] == [1, 2], "the alarm stops the run"
    dist.barrier()
    runs.train_here(arguments)


@pytest.mark.slow
def test_an_alarm_stops_a_recipe_that_then_resumes(tmp_path):
    run_ranks(4, stop_and_resume, tmp_path)
    record, steps = read_routing(tmp_path), runs.metrics(tmp_path)
    assert [row["step"] for row in steps] == [1, 2, 3, 4] and "routing/" not in json.dumps(steps)
    assert [(x.step, x.layer, x.kind) for x in record.alarms] == [(2, "layers.1", "sustained_drops")]
    assert (tmp_path / "routing/alarm-step-00000002.ckpt").is_dir()
    for name, values in {"loss": record["loss"], "drop_rate": record["drop_rate"][:, 0]}.items():
        np.testing.assert_allclose(values, np.reshape([row[name] for row in steps], (2, 2)).mean(1), rtol=1e-5)
