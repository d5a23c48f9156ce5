"""Every metric from the raw routes, token by token. Nothing here imports the product."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np

TIMES = ("expert_ms", "dispatch_ms", "wait_ms")
LENDING = ("lent_routes", "expert_copies", "executed_rank_imbalance")
BATCH_KEYS = {
    "instance": ("step", "microbatch", "replica", "document"),
    "local": ("step", "microbatch", "rank"),
    "microbatch": ("step", "microbatch", "replica"),
    "synchronized": ("step", "microbatch"),
    "online_global": ("step", "microbatch"),
    "exact_global": ("step",),
}


@dataclass(frozen=True)
class Token:
    """One token that is not padding, in one layer."""

    scores: np.ndarray  # [N]
    experts: list
    weights: list
    lost: list
    step: int  # from 1
    microbatch: int
    document: int
    position: float  # in [0,1)
    rank: int = 0
    replica: int = 0
    group: int = 0  # which expert group
    source: int = 0


def grouped(tokens, *keys):
    groups = defaultdict(list)
    for token in tokens:
        groups[tuple(getattr(token, key) for key in keys)].append(token)
    return list(groups.values())


def counts(tokens, size, lost=(False, True)):
    routes = [e for t in tokens for e, gone in zip(t.experts, t.lost, strict=True) if gone in lost]
    return np.bincount(routes, minlength=size) if routes else np.zeros(size, int)


def peak(load):
    return load.max() / load.mean()


def entropy_deficit(load):
    return 1 + sum(share * math.log(share) for share in load / load.sum() if share) / math.log(len(load))


def of_batch(tokens, load=None):
    soft = np.mean([t.scores for t in tokens], 0)
    size, load = len(soft), counts(tokens, len(soft)) if load is None else load
    return {
        "imbalance": peak(load),
        "centred_product": size * (load / load.sum()) @ soft - 1,  # Eq. 30, less 1
        "hard_norm": np.linalg.norm(load / load.sum() - 1 / size),
        "soft_norm": np.linalg.norm(soft - 1 / size),
        "cv": load.std() / load.mean(),
        "entropy_deficit": entropy_deficit(load),
        "never_selected": (load == 0).sum(),
        "never_selected_mass": soft[load == 0].sum(),
    }


def of_dispatch(tokens, size, ranks, rows):
    requested, kept = counts(tokens, size), counts(tokens, size, [False])
    received = kept.reshape(ranks, -1).sum(1)
    return {
        "requested_expert_imbalance": peak(requested),
        "kept_expert_imbalance": peak(kept),
        "requested_rank_imbalance": peak(requested.reshape(ranks, -1).sum(1)),
        "kept_rank_imbalance": peak(received),
        "kept_cv": kept.std() / kept.mean(),
        "kept_entropy_deficit": entropy_deficit(kept),
        "buffer_use": received.mean() / rows if rows else math.nan,
        "fullest": received.max() / rows if rows else math.nan,
    }


def of_token(token, widths):
    expert_width, shared_width, shared_gain = widths
    selected = token.scores[token.experts]
    squares = expert_width * sum(weight**2 for weight in token.weights) + shared_width * shared_gain**2
    return {
        "margin": selected.min() - np.delete(token.scores, token.experts).max(),
        "sum_p2": ((selected / selected.sum()) ** 2).sum(),
        "variance_ratio": squares / (len(selected) * expert_width + shared_width),
        "tokens_losing_any": any(token.lost),
        "tokens_losing_all": all(token.lost),
    }


def of_steps(run, biases, first, last):
    """`biases[s]` is the bias after s steps."""
    loads = [counts([t for t in run if t.step == s], len(biases[0])) for s in range(max(first - 1, 1), last + 1)]
    products = [np.mean((a / a.mean() - 1) * (b / b.mean() - 1)) for a, b in pairwise(loads)]
    moves = np.diff(biases[max(first - 2, 0) : last + 1], axis=0)
    turns = [turn < 0 for a, b in pairwise(moves) for turn in a * b if turn]
    return {
        "bias_range": np.ptp(biases[last]),
        "bias_drift": np.abs(biases[last] - biases[first - 1]).max() / (last - first + 1),
        "bias_reversals": fmean(turns) if turns else math.nan,
        "load_swing": math.sqrt(max(-fmean(products), 0)) if products else math.nan,
    }


def expected(run, biases, first, last, scope, widths, ranks=1, rows=None):
    """The metrics and arrays of steps `first` to `last`."""
    tokens, size = [t for t in run if first <= t.step <= last], len(biases[0])
    batches = []
    for batch in grouped(tokens, *BATCH_KEYS[scope]):
        so_far = [t for t in tokens if t.step == batch[0].step and t.microbatch <= batch[0].microbatch]
        batches.append(of_batch(batch, counts(so_far, size) if scope == "online_global" else None))
    dispatches = [of_dispatch(part, size, ranks, rows) for part in grouped(tokens, "step", "microbatch", "group")]
    values = of_steps(run, biases, first, last)
    for parts in (batches, dispatches, [of_token(token, widths) for token in tokens]):
        values |= {name: fmean(part[name] for part in parts) for name in parts[0] if name != "fullest"}
        values |= {f"{name}_worst": max(part[name] for part in parts) for name in parts[0] if "imbalance" in name}
    requested, dropped = counts(tokens, size), counts(tokens, size, [True])
    soft = np.mean([t.scores for t in tokens], 0)
    sources = [[t for t in tokens if t.source == source] for source in range(ranks)]
    places = [[t for t in tokens if int(16 * t.position) == place] for place in range(16)]
    return values | {
        "centred_product_worst": min(batch["centred_product"] for batch in batches),
        "buffer_use_worst": max(dispatch["fullest"] for dispatch in dispatches),
        "drop_rate": dropped.sum() / requested.sum(),
        "weight_removed": sum(np.dot(t.weights, t.lost) for t in tokens) / sum(sum(t.weights) for t in tokens),
        "dead_experts": (requested == 0).sum(),
        "dead_mass": soft[requested == 0].sum(),
        "starved_experts": (10 * requested < requested.mean()).sum(),
        "nonfinite_tokens": 0,
        "requested": requested,
        "dropped": dropped,
        "soft_mass": soft,
        "bias": biases[last],
        "traffic": [counts(part, size).reshape(ranks, -1).sum(1) for part in sources],
        "dropped_by_source": [counts(part, size, [True]).sum() for part in sources],
        "requested_by_place": [counts(part, size).sum() for part in places],
        "dropped_by_place": [counts(part, size, [True]).sum() for part in places],
    }


def check(record, layer, run, biases, scope, widths, ranks=1, rows=None):
    """Compare all that `record` holds of the layer with index `layer`."""
    for index, (last, length) in enumerate(zip(record["steps"], record["lengths"], strict=True)):
        values = expected(run, biases, last - length + 1, last, scope, widths, ranks, rows)
        assert set(record.metric_names) - set(values) == {*TIMES, *LENDING}
        assert all(np.isnan(record[name][index, layer]) for name in LENDING)
        for name, value in values.items():
            np.testing.assert_allclose(record[name][index, layer], value, rtol=1e-4, atol=2e-6, err_msg=name)
        expert_ms, dispatch_ms, wait_ms = (record[name][index, layer] for name in TIMES)
        assert index or (expert_ms > 0 and dispatch_ms > 0 and (wait_ms > 0) == (ranks > 1))
        tokens, size = [t for t in run if last - length < t.step <= last], len(biases[0])
        dispatches = [
            [
                [counts([t for t in part if t.source == source], size, lost).tolist() for source in range(ranks)]
                for lost in ([False, True], [False])
            ]
            for part in grouped(tokens, "step", "microbatch", "group")
        ]
        for sample in record.samples[(record.samples["step"] == last) & (record.samples["layer"] == layer)]:
            assert [sample["requested"].tolist(), sample["kept"].tolist()] in dispatches
