"""Everything that `plan RECIPE` says, as plain values.

`moe-plugin plan --json` prints every figure in bytes and shares, and for a run also the drop rate of every layer,
source rank and expert. For a recipe, the figures count this:

- active parameters: all but the experts that a token does not select. The embeddings count whole.
- FLOPs: matrix products, with the attention scores that the mask leaves, and nothing dropped or recomputed.
- weights, gradients, optimizer: a rank's parameters in the training precision; fp32 gradients; and Adam's moments and
  master weights, divided over the replicas that share them.
- activations: what is saved for backward, for all microbatches that the pipeline holds at once, after
  `model.recompute`.
- workspace: the most that one block needs on top of that.
- budget, buffer: the most routes that a rank computes, and the bytes of the rows that it receives.
- peer memory, spare slots: what `rowwise` and lending reserve.
- host save: the most host memory that a rank needs to save or load a checkpoint.
- a link: bytes from one rank to one other of its expert group, for one layer and microbatch, forward and backward. That
  includes rows, weights, ids and counts. Across nodes it is the mean over the rank's peers.
- sent a step, off node: a rank's bytes to all its peers, and to those on other nodes, with recomputed forwards and any
  prepass. Gradient reduction and tensor, expert-tensor and pipeline traffic are not counted.
- worst: for memory, all routes of every layer go to one rank. For a link, both ends send each other all they can.
"""

from typing import Any

from moe_plugin_recipes.plan import sizes
from moe_plugin_recipes.plan.dispatch import Dispatch
from moe_plugin_recipes.plan.job import Job
from moe_plugin_recipes.plan.memory import rank_memory


def forecast(job: Job) -> dict[str, Any]:
    moe, parallel = job.recipe.moe, job.recipe.parallel
    dispatch, notes, stages = Dispatch(job), list(job.notes), range(job.recipe.parallel.pipeline)
    chosen, reason = dispatch.choice()
    modelled = chosen if chosen in dispatch.names else dispatch.names[0]
    if modelled != chosen:
        notes.append(f"moe.dispatcher={chosen} has no model here, so the memory is that of {modelled}.")
    if moe.experts in ("megatron", "transformer_engine"):
        notes.append(f"moe.experts={moe.experts} is counted as plain autograd; its fusions may hold less.")

    if dispatch.setup.lending:
        notes.append("Bytes leave out the copies of lent experts; plan RUN counts those from a run's routing.")

    def fullest(name: str, collapsed: bool) -> int:
        return max(rank_memory(job, dispatch, name, stage, collapsed)["total"] for stage in stages)

    def stage_figures(stage: int) -> dict[str, int]:
        own = sizes.rank_parameters(job, stage)
        worst = rank_memory(job, dispatch, modelled, stage, collapsed=True)["total"]
        memory = rank_memory(job, dispatch, modelled, stage)
        return {"stage": stage, "parameters": own.dense + own.experts} | memory | {"worst_total": worst}

    kinds = ("replicas", "tensor", "context", "pipeline", "virtual_pipeline", "expert", "expert_tensor")
    return {
        "layout": {"ranks": job.ranks, "nodes": parallel.node_count, "device": "gpu" if job.on_gpu else "cpu"}
        | {kind: getattr(parallel, kind) for kind in kinds}
        | {"microbatches": job.microbatches, "precision": job.recipe.train.precision, "vocabulary": job.vocabulary},
        "parameters": sizes.parameters(job),
        "flops": sizes.flops(job),
        "memory": [stage_figures(stage) for stage in stages],
        "capacity": {
            "policy": moe.capacity.policy,
            "factor": None if dispatch.budget is None else moe.capacity.factor,
            "overflow": moe.capacity.overflow,
            "tokens": dispatch.tokens,
            "routes": moe.top_k * dispatch.tokens,
            "budget": dispatch.budget,
            "reserved_rows": dispatch.setup.reserved_rows(dispatch.max_tokens),
        },
        "dispatcher": {"name": chosen, "reason": reason},
        "dispatchers": [
            dispatch.figures(name) | {"memory_bytes": fullest(name, False), "worst_memory_bytes": fullest(name, True)}
            for name in dispatch.names
        ],
        "notes": notes,
    }
