"""The name and meaning of each metric. A value is one layer's in one logging interval; NaN means not measured.

The manual's page of metrics is generated from the comments in this file.
"""

# Computed for each balance batch, then averaged. f is each expert's share of the routes, P its mean score, u = 1/N.
BATCH = (
    "imbalance",  # max/mean of the requested counts
    "centred_product",  # N(f−u)·(P−u), which is the balance loss less 1
    "hard_norm",  # ‖f−u‖₂
    "soft_norm",  # ‖P−u‖₂
    "cv",  # standard deviation of the requested counts over their mean
    "entropy_deficit",  # 1 − H(f)/log N
    "never_selected",  # experts with no request
    "never_selected_mass",  # their share of P
)
# Computed for each dispatch: one microbatch of each rank of an expert group. Means over dispatches.
DISPATCH = (
    "requested_expert_imbalance",  # these four: max/mean load of the experts or ranks, before and after capacity
    "kept_expert_imbalance",
    "requested_rank_imbalance",
    "kept_rank_imbalance",
    "kept_cv",
    "kept_entropy_deficit",
    "buffer_use",  # kept routes over the rows that capacity allows, averaged over destinations; NaN if dropless
)
# Each also has a `<name>_worst`: the lowest centred product, the fullest destination, and otherwise the highest.
EXTREMES = ("imbalance", "centred_product", *DISPATCH[:4], "buffer_use")
# Means over tokens, padding left out.
TOKEN = (
    "margin",  # lowest selected score less highest unselected one; negative where a bias or group limit overrules
    "sum_p2",  # Σp² of the selected scores, normalised to sum to 1
    "variance_ratio",  # the output's variance over a dense MLP's, as the route weights and merge gains predict it
    "tokens_losing_any",  # share of tokens that lose at least one route
    "tokens_losing_all",
)
INTERVAL = (
    "drop_rate",  # dropped routes over requested routes
    "weight_removed",  # share of the selected mixture weight that was on dropped routes
    "dead_experts",  # experts with no request from any rank in the whole interval
    "dead_mass",  # their share of the interval's summed scores
    "starved_experts",  # experts with under a tenth of the mean number of requests in the interval
    "nonfinite_tokens",  # number of tokens with a score that is NaN or infinite
    "bias_range",  # max − min, at the interval's end
    "bias_drift",  # largest net change of an expert's bias, per step
    "bias_reversals",  # share of an expert's consecutive bias moves that go opposite ways; NaN if there are none
    "load_swing",  # RMS part of an expert's load that alternates from step to step, over the mean load
    "expert_ms",  # the slowest rank's expert time in one sampled forward
    "dispatch_ms",  # dispatch and combine in that forward, without waiting
    "wait_ms",  # a rank's mean wait for the others of its expert group in that forward
)
# Means over dispatches under capacity.overflow=lend, and otherwise NaN. They come last: release 0.1's files lack them.
LENDING = (
    "lent_routes",  # share of the routes that a borrower computes
    "expert_copies",  # experts that the ranks of an expert group borrow, in all
    "executed_rank_imbalance",  # max/mean of the routes that ranks compute
)
METRICS = (*BATCH, *DISPATCH, *(f"{name}_worst" for name in EXTREMES), *TOKEN, *INTERVAL, *LENDING)

TERMS = ("instance", "local", "microbatch", "synchronized", "online_global", "exact_global", "z")
# The objective's terms outside the MoE layers, and the arrays that hold them.
OUTER_TERMS = {"task": "loss", "mtp": "mtp_loss", "other": "other_loss"}
POSITION_BINS = 16
