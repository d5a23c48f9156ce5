"""The name and meaning of each metric. A value is one layer's in one logging interval; NaN means not measured.

The manual's page of metrics is generated from the comments in this file.
"""

# Means over the balance batches of the layer's first balance loss, or over each rank's microbatches if it has none.
# f is each expert's share of the requested routes, p its mean score, and u is 1/N.
BATCH = (
    "imbalance",  # max/mean of the requested counts
    "centred_product",  # N(f−u)·(p−u), which is the balance loss less 1
    "hard_norm",  # ‖f−u‖₂
    "soft_norm",  # ‖p−u‖₂
    "cv",  # standard deviation of the requested counts over their mean
    "entropy_deficit",  # 1 − the entropy of f / log N
    "never_selected",  # experts with no request
    "never_selected_mass",  # their share of p
)
# Means over dispatches. A dispatch is one microbatch from each rank of an expert group.
DISPATCH = (
    "requested_expert_imbalance",  # max/mean of the requested routes over experts
    "kept_expert_imbalance",  # the same of the kept routes
    "requested_rank_imbalance",  # max/mean of the requested routes over destination ranks
    "kept_rank_imbalance",  # the same of the kept routes
    "kept_cv",  # standard deviation of the experts' kept counts over their mean
    "kept_entropy_deficit",  # 1 − the entropy of their shares / log N
    "buffer_use",  # computed routes over the rows that our capacity allows a destination; NaN without one
)
# Each also has a `<name>_worst`: the lowest centred product, the fullest destination, and otherwise the highest.
EXTREMES = ("imbalance", "centred_product", *DISPATCH[:4], "buffer_use")
# Means over tokens, padding left out.
TOKEN = (
    "margin",  # lowest selected score less highest unselected one; negative where a bias or group limit overrules
    "sum_p2",  # Σp² of the selected scores, normalised to sum to 1; 1/K if they are equal
    "variance_ratio",  # the output's variance over a dense MLP's, predicted from the merge without a shared gate
    "tokens_losing_any",  # share of tokens that lose at least one route
    "tokens_losing_all",  # share of tokens that lose all K
)
# Taken over the whole interval, apart from the times.
INTERVAL = (
    "drop_rate",  # dropped routes over requested routes
    "weight_removed",  # share of the selected mixture weight that was on dropped routes
    "dead_experts",  # experts with no request from any rank in the whole interval
    "dead_mass",  # their share of the interval's summed scores
    "starved_experts",  # experts with under a tenth of the mean number of requests in the interval
    "nonfinite_tokens",  # number of tokens with a score that is NaN or infinite
    "bias_range",  # the largest bias less the smallest, at the interval's end
    "bias_drift",  # largest net change of an expert's bias, per step
    "bias_reversals",  # share of an expert's consecutive bias moves that go opposite ways; NaN if there are none
    "load_swing",  # RMS part of an expert's load that alternates from step to step, over the mean load
    "expert_ms",  # the slowest rank's expert time in one sampled forward
    "dispatch_ms",  # dispatch and combine in that forward, without waiting
    "wait_ms",  # a rank's mean wait for the others of its expert group in that forward
)
# Means over dispatches under capacity.overflow=lend, and otherwise NaN.
LENDING = (
    "lent_routes",  # share of the routes that a borrower computes
    "expert_copies",  # experts that the ranks of an expert group borrow, in all
    "executed_rank_imbalance",  # max/mean of the routes that ranks compute
)
# Lending's come last, since release 0.1's files lack them.
METRICS = (*BATCH, *DISPATCH, *(f"{name}_worst" for name in EXTREMES), *TOKEN, *INTERVAL, *LENDING)

TERMS = ("instance", "local", "microbatch", "synchronized", "online_global", "exact_global", "z")
# The objective's terms outside the MoE layers, and the arrays that hold them.
OUTER_TERMS = {"task": "loss", "mtp": "mtp_loss", "other": "other_loss"}
POSITION_BINS = 16
