"""NVIDIA's 14 tuned jobs: what each is granted in a dry run, and its gradients when shrunk to CPU ranks."""

import contextlib
import re

import pytest
import torch.distributed as dist
from megatron.core import utils
from megatron.core.transformer.moe import moe_utils, router

from integration.cases import run_cases
from integration.launch import tuned
from integration.launch.jobs import dry_run, ours, stock
from integration.launch.tuned import TUNED
from integration.megatron.models import Norm
from integration.ranks import run_ranks
from moe_plugin import ConfigError
from moe_plugin.diagnostics import read_routing
from moe_plugin.megatron.compat import engine
from tests.compare import relative_error

BF16 = 4 * 2**-7
WITHOUT_CAPACITY = [name for name, job in TUNED.items() if "rank-capacity-factor" not in job.tuning]
IN_BF16 = [name for name, job in TUNED.items() if "--fp8-format" not in job.tuning]


def pretend_engine():
    """The parser asks Transformer Engine only for its version, and whether it has the fused permutations."""
    utils._te_version = max(utils.get_te_version(), utils.PkgVersion("2.20"))
    for name, function in vars(moe_utils).items():
        if name.startswith("fused_") and function is None:
            setattr(moe_utils, name, NotImplemented)


def verdict(job, asked=""):
    """The last lines that a dry run prints, as part → what became of it; or the refusal."""
    try:
        rows = dry_run(f"{job.flags} {asked}", job.ranks).splitlines()[-6:]
    except ConfigError as error:
        return {"refused": str(error)}
    return dict(row.split(maxsplit=1) for row in rows)


def verdicts():
    pretend_engine()
    found = {(name, "unasked"): verdict(job) for name, job in TUNED.items()}
    for name in WITHOUT_CAPACITY:
        asked = "--plugin moe.capacity.policy=rank" + " moe.experts=triton" * (name in IN_BF16)
        found[name, "asked"] = verdict(TUNED[name], asked)
    return found


@pytest.fixture(scope="module")
def granted():
    return run_ranks(1, verdicts)[0]


def test_the_table_has_the_sizes_that_the_manual_gives():
    assert (len(TUNED), len(WITHOUT_CAPACITY), len(IN_BF16)) == (14, 11, 3)


@pytest.mark.parametrize("name", TUNED)
def test_each_gets_the_monitor_and_our_losses_on_its_own_fused_router(granted, name):
    parts = granted[name, "unasked"]
    assert parts.get("monitor") == "writes to run/routing", parts
    assert parts["balancing"] == ("ours (instance loss, bias)" if "deepseek" in name else "ours (microbatch loss)")
    assert parts["router"].startswith("Megatron's, which keeps its fusion")


@pytest.mark.parametrize("name", WITHOUT_CAPACITY)
def test_each_without_a_capacity_can_have_ours(granted, name):
    parts = granted[name, "asked"]
    assert parts.get("capacity") == "ours (rank, factor 1.25), before Megatron's dispatcher", parts
    assert parts["dispatcher"].startswith(f"Megatron's (flex on {TUNED[name].backend})")


@pytest.mark.parametrize("name", IN_BF16)
def test_each_in_bf16_can_have_our_experts(granted, name):
    assert granted[name, "asked"].get("experts") == "ours (triton)", granted[name, "asked"]


def shrunk(job):
    """At most two ranks of each kind. Graphs, FP8, flex, fusions and all else of Transformer Engine need a GPU.

    DeepSeek's latent attention is replaced by the plain one.
    """
    tensor, stages = (min(size, 2) for size in job.layout[:2])
    flags = [tuned.COMMON, f"--tensor-model-parallel-size {tensor} --pipeline-model-parallel-size {stages}"]
    flags += ["--expert-model-parallel-size 2 --num-layers 4 --num-experts 8 --num-attention-heads 4 --train-iters 2"]
    flags += [flag for flag in (*tuned.BUCKETS.split(), "--overlap-moe-expert-parallel-comm") if flag in job.tuning]
    if job.model == tuned.DEEPSEEK:
        flags += [tuned.DEEPSEEK_ROUTER, "--moe-layer-freq [0,1,1,1] --moe-shared-expert-intermediate-size 12"]
        flags += ["--moe-router-num-groups 4 --moe-router-group-topk 2 --pipeline-model-parallel-layout Et|t|t|tmL"]
    else:
        # At its own 0.001, rounding in bf16 would hide a wrong balance gradient.
        flags += ["--group-query-attention --num-query-groups 2 --moe-aux-loss-coeff 1"]
        flags += [f"{tuned.CHUNKS} 1"] * (stages > 1)
    if recomputed := re.search(r"--recompute-modules (\w+) (\w+)", job.tuning):
        flags += [f"{tuned.RECOMPUTE} {recomputed[2]}"]  # mla_up_proj and moe_act need Transformer Engine.
    return " ".join(flags), 2 * stages


class SameRoutes:
    """Gives a second job the routes of a first. In bf16 our experts round differently, which flips near-ties."""

    def __init__(self):
        self.recorded, self.replaying = [], False
        self.widest_tie = 0.0  # how much a replayed route scores below the job's own choice, over the scores' range

    @contextlib.contextmanager
    def in_use(self, replaying):
        self.replaying, select = replaying, router.topk_routing_with_score_function
        with pytest.MonkeyPatch.context() as patch:
            replayed = lambda *args, **kwargs: select(*args, **kwargs | {"router_replay": self})  # noqa: E731
            patch.setattr(router, "topk_routing_with_score_function", replayed)
            yield

    def get_replay_topk(self, scores, top_k, groups, group_top_k, select):
        best, experts = select(scores, top_k, num_groups=groups, group_topk=group_top_k)
        if not self.replaying:
            self.recorded.append(experts)
            return best, experts
        experts = self.recorded.pop(0)
        gap = (best.sum(1) - scores.gather(1, experts).sum(1)) / (scores.amax(1) - scores.amin(1))
        self.widest_tie = max(self.widest_tie, gap.max().item())
        return scores.gather(1, experts), experts


def follows_stock(name, folder):
    job, _ = shrunk(TUNED[name])
    if name in IN_BF16 and "--overlap-moe" not in job:  # The overlap schedule refuses fp32.
        job = job.replace("--bf16", "")
    engine.WrappedTorchNorm.__new__ = lambda _, *args, **kwargs: Norm(*args, **kwargs)
    stock(f"{job} --save {folder} --save-interval 1 --exit-interval 1")
    job += f" --load {folder}"
    # With two expert ranks, a factor of 2 runs all of admission and drops nothing.
    asked = f"router=megatron moe.dispatcher=megatron monitor.folder={folder}/routing"
    asked += " moe.capacity.policy=rank moe.capacity.factor=2" * (name in WITHOUT_CAPACITY)
    asked += f" moe.experts={'torch' if name in IN_BF16 else 'megatron'}"
    routes = SameRoutes()
    with routes.in_use(replaying=False):
        theirs = stock(job)
    with routes.in_use(replaying=True):
        mine = ours(f"{job} --plugin {asked}")
    assert not routes.recorded and routes.widest_tie < BF16, routes.widest_tie
    assert "TopKRouter" in mine.parts and ("PluginSequentialMLP" in mine.parts) == (name in IN_BF16)
    assert mine.gradients.keys() == theirs.gradients.keys()
    errors = {key: relative_error(mine.gradients[key], theirs.gradients[key]) for key in theirs.gradients}
    assert max(errors.values()) < (BF16 if "--bf16" in job else 1e-5), errors
    dist.barrier()
    rows = read_routing(folder / "routing")
    assert rows["requested"].sum() == 4 * 8 * 16 * 2  # MoE layers × samples × length × K
    if mine.loss:
        assert rows["loss"].tolist() == pytest.approx([mine.loss[2]], rel=1e-3)


def rounds_no_worse_than_stock(name, folder):
    """On the same routes, both are measured against the same weights in fp32."""
    job, _ = shrunk(TUNED[name])
    stock(f"{job} --save {folder} --save-interval 1 --exit-interval 1")
    job += f" --load {folder} --no-load-optim"
    routes = SameRoutes()
    with routes.in_use(replaying=False):
        theirs = stock(job)
    routes.recorded *= 2
    with routes.in_use(replaying=True):
        mine = ours(f"{job} --plugin router=megatron moe.dispatcher=megatron moe.experts=torch")
        wide = stock(job.replace("--bf16", ""))
    exact = dict(zip(theirs.gradients, wide.gradients.values(), strict=True))  # bf16's wrapper prefixes the names.
    assert "PluginSequentialMLP" in mine.parts and routes.widest_tie < BF16
    errors = [max(relative_error(run.gradients[key], exact[key]) for key in exact) for run in (mine, theirs)]
    assert errors[0] < 1.5 * errors[1], errors


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_shrunk_jobs_have_stocks_gradients(tmp_path, ranks):
    """Jobs that differ only in what needs a GPU shrink to the same one, which runs once."""
    distinct = {(shrunk(job), name in WITHOUT_CAPACITY, name in IN_BF16): name for name, job in TUNED.items()}
    cases = [(follows_stock, name, tmp_path / name) for ((_, needed), *_), name in distinct.items() if needed == ranks]
    cases += [(rounds_no_worse_than_stock, "qwen3_30b-gb200-bf16", tmp_path / "rounding")] * (ranks == 2)
    faults = {case[1]: fault for case, fault in zip(cases, run_cases(ranks, cases), strict=True) if fault}
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
