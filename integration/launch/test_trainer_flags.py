"""Flags that only Megatron's trainer acts on: with all of our parts, the job and what it records are stock's."""

import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
from megatron.core.transformer.transformer_layer import TransformerLayer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from integration.cases import case_name, run_cases
from integration.launch.jobs import largest_gap, ours, stock
from integration.launch.test_flags import DEEPSEEK, EXPERTS, FP32, OURS, OWN
from moe_plugin.megatron.checkpoint import conventions
from tests.compare import assert_close

router_trace = pytest.importorskip("megatron.core.transformer.moe.router_trace")
activation_logging = pytest.importorskip("megatron.training.activation_logging")

METRICS = ("logits-max", "decision-entropy", "health", "seq-aux-decomposition", "routing-balance", "expert-bias")
CHUNKS = "--mlp-chunks-for-training 2 --moe-aux-loss-coeff 1"


def from_one_checkpoint(folder, flags):
    job = f"{EXPERTS} {flags} --train-iters 3 --save-interval 1"
    stock(f"{job} --save {folder}/start --exit-interval 1")
    return f"{job} --load {folder}/start"


def moves_the_same_biases(folder, flags, moved, router):
    """`moved` has a digit for the decoder's bias, and one for multi-token prediction's."""
    job = from_one_checkpoint(folder, DEEPSEEK + " --fp16" * ("fp16" in flags))
    job += f" {flags} --finetune"
    theirs, mine = stock(job), ours(f"{job} --plugin router={router}")
    assert mine.parts >= OURS - {"PluginRouter"} and mine.biases[1].keys() == theirs.biases[1].keys()
    for step, biases in theirs.biases.items():
        for name in biases:
            assert_close(mine.biases[step][name], biases[name], name=f"{name} after step {step}")
    assert "".join(str(int(not bias.equal(mine.biases[1][name]))) for name, bias in mine.biases[3].items()) == moved
    assert mine.loss == pytest.approx(theirs.loss, rel=FP32 if "fp16" not in flags else 4 * 2**-10)
    assert "fp16" not in flags or (mine.skipped and mine.skipped == theirs.skipped)


def each_chunk_adds_its_loss(folder, kind, router):
    job = from_one_checkpoint(folder, f"{CHUNKS} --moe-z-loss-coeff 0.1 --moe-router-load-balancing-type {kind}")
    in_chunks = TransformerLayer._run_mlp_in_chunks

    def last_to_first(layer, hidden, *rest):
        output, bias = in_chunks(layer, hidden.flip(0), *rest)
        return output.flip(0), bias

    with pytest.MonkeyPatch.context() as patch:
        if kind == "global_aux_loss":  # Our running counts take the chunks in the order of backward.
            patch.setattr(TransformerLayer, "_run_mlp_in_chunks", last_to_first)
        theirs = stock(job)
    assert largest_gap(ours(f"{job} --plugin router={router}"), theirs) < FP32


def the_exact_loss_spans_the_chunks(folder):
    """Two chunks each add a whole loss, and so equal stock's over one unchunked microbatch at twice the strength."""
    job = from_one_checkpoint(folder, "--moe-router-load-balancing-type global_aux_loss --micro-batch-size 4")
    mine = ours(f"{job} {CHUNKS} --plugin moe.balance.scope=exact_global")
    assert largest_gap(mine, stock(f"{job} --moe-aux-loss-coeff 2")) < FP32


def documents_are_found_over_context_ranks(folder):
    length, MockGPTLowLevelDataset.max_sequence_length = MockGPTLowLevelDataset.max_sequence_length, 8
    job = f"""{OWN} without_attention --train-iters 3 --save-interval 1 --calculate-per-token-loss --global-batch-size 4
    --dataloader-inter-document-masking --plugin moe.balance.scope=instance moe.balance.coeff=1"""
    whole = ours(f"{job} --save {folder}")
    cut = ours(f"{job} --load {folder} --ckpt-step 1 --context-parallel-size 2 --micro-batch-size 4")
    MockGPTLowLevelDataset.max_sequence_length = length
    assert largest_gap(cut, whole) < FP32


def a_sinkhorn_job_of_the_first_release_resumes(folder):
    job = f"{EXPERTS} --moe-router-load-balancing-type sinkhorn --train-iters 2 --save-interval 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conventions, "is_sinkhorn", lambda _: False)  # It recorded the flags, which sinkhorn ignores.
        straight = ours(f"{job} --save {folder} --plugin step=watch")
    resumed = ours(f"{job} --load {folder} --ckpt-step 1")
    assert resumed.parts == OURS and largest_gap(resumed, straight) < FP32


def the_trainers_records_are_stocks(folder, plugin):
    job = from_one_checkpoint(folder, DEEPSEEK) + " --tensor-metrics"
    job += "".join(f" layer-router-{name}:1" for name in METRICS)
    job += " --moe-routing-trace-capture-logits --save-tokens-per-expert-interval 3 --save-interval 100"
    for run, name in ((stock, "stock"), (lambda flags: ours(f"{flags} {plugin}"), "ours")):
        router_trace._MOE_ROUTER_TRACER = activation_logging._LOGGER = None
        to = folder / name
        parts = run(f"{job} --save {to} --tensorboard-dir {to}/board --moe-routing-trace-path {to}/trace").parts
        router_trace.get_moe_router_tracer().flush()
    router_trace._MOE_ROUTER_TRACER = None
    dist.barrier()
    assert parts == OURS
    traces = {
        name: [_lines(path) for path in sorted((folder / name / "trace").glob("*.jsonl"))] for name in ("stock", "ours")
    }
    routes = {name: np.sort([[row.pop("top_indices") for row in rank] for rank in traces[name]]) for name in traces}
    assert routes["ours"].size and (routes["ours"] == routes["stock"]).all() and traces["ours"] == traces["stock"]
    logits = [_bfloat16(min((folder / name / "trace").glob("logits*"))) for name in ("ours", "stock")]
    assert_close(*logits, 2**-7)

    # Stock counts only in Transformer Engine's experts, so its trace is the reference.
    counted = next(row for row in _lines(folder / "ours/tokens_per_expert/rank0.jsonl") if row["block"] == "decoder")
    last = [row["block"] == "decoder" and row["step"] == traces["stock"][0][-1]["step"] for row in traces["stock"][0]]
    assert counted["tpe"] == [np.bincount(each.flatten())[:4].tolist() for each in routes["stock"].swapaxes(0, 1)[last]]

    mine, theirs = (EventAccumulator(str(folder / name / "board")).Reload() for name in ("ours", "stock"))
    tags = [tag for tag in theirs.Tags()["scalars"] if "-router-" in tag]
    assert all(any(name in tag for tag in tags) for name in METRICS), tags
    for tag in tags:
        values = [[event.value for event in board.Scalars(tag)] for board in (mine, theirs)]
        assert values[0] == pytest.approx(values[1], rel=1e-4, abs=1e-6), tag


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def _bfloat16(path):
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.bfloat16)


CASES = [
    (moves_the_same_biases, "--freeze-all-layers", "00", "ours"),
    (moves_the_same_biases, "--freeze-base-model-for-mtp", "01", "ours"),
    (moves_the_same_biases, "--freeze-base-model-for-mtp", "01", "megatron"),
    (moves_the_same_biases, "--fp16", "11", "ours"),
    (each_chunk_adds_its_loss, "aux_loss", "megatron"),
    (each_chunk_adds_its_loss, "seq_aux_loss", "ours"),
    (each_chunk_adds_its_loss, "global_aux_loss", "ours"),
    (the_exact_loss_spans_the_chunks,),
    (documents_are_found_over_context_ranks,),
    (a_sinkhorn_job_of_the_first_release_resumes,),
    # With a prepass, which they must not record. Its loss is too weak to change a route.
    (the_trainers_records_are_stocks, "--plugin moe.balance.scope=exact_global moe.balance.coeff=1e-12"),
]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    cases = [(function, tmp_path_factory.mktemp("job"), *arguments) for function, *arguments in CASES]
    return dict(zip(CASES, run_cases(2, cases), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_on_two_ranks(faults, case):
    assert faults[case] is None, faults[case]
