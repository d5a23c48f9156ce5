"""A launcher job's `--save` folder exports as it is, with the logits of the model that Megatron trained."""

import json
import shutil

import numpy as np
import pytest
import torch

from integration.launch.jobs import MODEL, Callback, fresh_trainer, launch, read_settings
from integration.ranks import run_ranks
from integration.recipes.test_evaluation import evaluate, refusal
from moe_plugin import ConfigError
from moe_plugin_recipes.convert.checkpoint import Checkpoint
from moe_plugin_recipes.export.megatron_job import Arguments, job_recipe
from tests.recipes.convert.models import convert, load

TOKENS = torch.randint(64, (2, 16), generator=torch.Generator().manual_seed(0))
LATENT = """--multi-latent-attention --qk-layernorm --q-lora-rank 12 --kv-lora-rank 8 --qk-head-dim 6 --v-head-dim 10
--qk-pos-emb-head-dim 8 --rotary-scaling-factor 4 --original-max-position-embeddings 8 --mscale-all-dim 1"""
SIGMOID = """--num-experts 8 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
--moe-router-bias-update-rate 0.05 --moe-router-num-groups 2 --moe-router-group-topk 1
--moe-router-topk-scaling-factor 2.5 --moe-shared-expert-intermediate-size 12 --moe-layer-freq [0,1]"""
# Name → the architecture, and the job's flags.
JOBS = {
    "qwen3": (
        "qwen3_moe",
        "--qk-layernorm --group-query-attention --num-query-groups 1 --kv-channels 12 --rotary-base 300 "
        "--norm-epsilon 1e-3 --moe-router-topk 3",
    ),
    "deepseek": ("deepseek_v3", f"{LATENT} {SIGMOID} --mtp-num-layers 1 --norm-epsilon 1e-3"),
    "changed": (
        "moe_plugin",
        f"{SIGMOID} --use-rope-scaling --rotary-percent 0.5 --plugin moe.merge=olmo moe.group_score_k=3",
    ),
    "situ": (
        "moe_plugin",
        "--no-bias-swiglu-fusion --activation-func-tanh-clamp-scale 0.5 --activation-func-tanh-clamp-scale-linear 0.8 "
        "--moe-latent-size 8 --moe-use-norm-before-up-proj --moe-router-pre-softmax "
        "--moe-router-load-balancing-type quantile_balancing",
    ),
    "sinkhorn": (
        "qwen2_moe",
        "--moe-router-load-balancing-type sinkhorn --moe-router-topk-scaling-factor 2 --moe-router-enable-expert-bias "
        "--moe-router-score-function sigmoid --moe-router-bias-update-rate 0.1 --plugin step=watch",
    ),
    "watched": (
        "qwen2_moe",
        "--moe-router-pre-softmax --add-qkv-bias --position-embedding-type yarn "
        "--rotary-scaling-factor 4 --yarn-original-max-position-embeddings 8 --plugin step=watch",
    ),
}


class Probe(Callback):
    def on_train_end(self, context):
        (model,) = context.model
        future = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)
        device = next(model.parameters()).device
        with torch.no_grad():
            inputs = (TOKENS, torch.arange(16).expand(2, -1), future)
            self.logits = model.eval()(*(tensor.to(device) for tensor in inputs)).cpu()


def train(root):
    logits = {}
    for name, (_, flags) in JOBS.items():
        words, probe = f"{MODEL} --train-iters 3 --save-interval 2 --save {root / name} {flags}".split(), Probe()
        with fresh_trainer():
            launch(words, read_settings(words), [probe])
        logits[name] = probe.logits
    return logits


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")
    return root, run_ranks(1, train, root)[0]


def assert_exports(source, logits, target, *options):
    assert convert("export", source, target, *options) == 0
    assert (load(target)(TOKENS).logits - logits).abs().max() < 1e-4


@pytest.mark.parametrize("name", JOBS)
def test_a_save_folder_exports_as_it_is(name, jobs, tmp_path):
    root, logits = jobs
    assert_exports(root / name, logits[name], tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == JOBS[name][0]


def test_the_checkpoints_own_record_wins_over_a_recipe_that_gives_only_shapes(jobs, tmp_path, capsys):
    root, logits = jobs
    (recipe := tmp_path / "shapes.yaml").write_text(
        "model: {layers: 2, hidden_size: 16, heads: 2, kv_heads: 1, head_dim: 12, qk_norm: true}\n"
        "moe: {num_experts: 4, top_k: 2, expert_width: 12}\n"
    )
    assert_exports(root / "qwen3" / "iter_0000003", logits["qwen3"], tmp_path / "out", "--recipe", recipe)
    said = capsys.readouterr().err
    assert all(setting in said for setting in ("moe.top_k=3", "model.rope_base=300", "'routed': 1"))


def evaluations(root, names):
    np.save(file := root / "tokens.npy", torch.cat([TOKENS, TOKENS[:, :1]], 1).numpy())
    data, size = f"data.validation_path={file}", "data.vocab_size=64"
    batch = "train.global_batch=2 train.validation_batches=1 model.sequence_length=16 parallel.accelerator=cpu"
    losses = [evaluate(f"{root / name} {data} {size} {batch}")["loss"] for name in names]
    mistakes = (size, data, f"{data} {size} moe.top_k=1 moe.normalize=false")
    return losses, [refusal(f"{root / 'qwen3'} {mistake}") for mistake in mistakes]


def test_eval_gives_the_loss_of_the_model_that_megatron_trained(jobs):
    root, logits = jobs
    ((losses, refusals),) = run_ranks(1, evaluations, root, [*JOBS, "qwen3/iter_0000003"])
    labels = TOKENS.roll(-1, 1).flatten()
    expected = [torch.nn.functional.cross_entropy(logits[x].flatten(0, 1), labels).item() for x in (*JOBS, "qwen3")]
    assert losses == pytest.approx(expected, rel=1e-5)
    fixes = ("give data.validation_path", "give data.tokenizer", "moe.top_k=1 differs from the 3")
    assert all(fix in error for fix, error in zip(fixes, refusals, strict=True)), refusals


def recorded(folder):
    common = Checkpoint(folder / "iter_0000003").common_state()
    return common["args"], common["content_metadata"]


def test_the_first_releases_record_is_completed_from_the_flags(jobs):
    args, metadata = recorded(folder := jobs[0] / "changed")
    expected = job_recipe(Arguments(**args), metadata, folder)
    del metadata["moe_plugin"]["selection"]
    assert job_recipe(Arguments(**args), metadata, folder) == expected
    assert expected.moe.group_score_k == 3


@pytest.mark.parametrize(
    "change",
    [
        {"normalization": "LayerNorm"},
        {"position_embedding_type": "learned_absolute"},
        {"rotary_interleaved": True},
        {"moe_layer_freq": [1, 0]},
        {"qk_l2_norm": True},
        {"layernorm_zero_centered_gamma": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_flag_that_no_architecture_has_is_named(change, jobs):
    args, metadata = recorded(folder := jobs[0] / "qwen3")
    assert change.keys() <= args.keys()
    with pytest.raises(ConfigError, match=f"the job's {next(iter(change))}="):
        job_recipe(Arguments(**args | change), metadata, folder)


def test_a_bias_on_the_logits_is_refused_under_sigmoid_scores(jobs):
    args, _ = recorded(folder := jobs[0] / "situ")
    with pytest.raises(ConfigError, match="train with the global_batch estimator"):
        job_recipe(Arguments(**args | {"moe_router_score_function": "sigmoid"}), {}, folder)


def test_a_save_folder_whose_newest_checkpoint_is_gone(jobs, tmp_path, capsys):
    folder = shutil.copytree(jobs[0] / "qwen3", tmp_path / "save", ignore=shutil.ignore_patterns("iter_0000003"))
    assert convert("export", folder, tmp_path / "out") == 2
    assert "names '3', which is no checkpoint" in capsys.readouterr().err
