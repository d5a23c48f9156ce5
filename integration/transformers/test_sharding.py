"""Whole runs with sharded models on real ranks: loading, training, resuming and saving, against one process."""

import json
import runpy
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from integration.ranks import run_ranks
from integration.recipes.runs import as_torchrun
from integration.transformers.models import BALANCE, ON_EXPERTS, ROWS, Stack, microbatches, one_step, stack
from moe_plugin import ConfigError, shard
from moe_plugin.lightning import ExpertBiasUpdate, ExpertParallelStrategy, LoadBalancing, RoutingMonitor, WindowLoader
from moe_plugin.transformers import BalancingCallback, attach, load_pretrained, save_pretrained
from tests.transformers.families import batch, relative_error, tiny_class, tiny_model
from tests.transformers.loops import QUIET, Tuned, rows

ROOT = Path(__file__).parents[2]
FAMILIES, STEPS = ("qwen3_moe", "deepseek_v3"), 4


def on_meta(folder):
    with torch.device("meta"):
        return attach(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)))


def fit(family, model, rank=0, world=1, callbacks=(), resume=None, **options):
    """This rank's loss in each step."""
    if not isinstance(model, Stack):
        model.gradient_checkpointing_enable()
    module = Tuned(model, lambda weights: torch.optim.AdamW(weights, 3e-3, eps=1e-6))
    callbacks = [LoadBalancing(**BALANCE), *[ExpertBiasUpdate(0.01)] * (family == "deepseek_v3"), *callbacks]
    settings = QUIET | {"max_epochs": STEPS, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2} | options
    trainer = L.Trainer(accelerator="cpu", devices=world, callbacks=callbacks, num_sanity_val_steps=0, **settings)
    loader = WindowLoader(list(DataLoader(rows(ROWS)[rank::world], ROWS // world // 2)))
    trainer.fit(module, loader, DataLoader(rows(world)), ckpt_path=resume)
    return torch.tensor(module.losses).view(-1, 2).mean(1)


def on_four_ranks(folder):
    as_torchrun()
    rank, results = dist.get_rank(), {}
    for family in FAMILIES:
        model, out = on_meta(folder / family), folder / f"{family}-run"
        callbacks = [ModelCheckpoint(out, "{step}", save_top_k=-1), RoutingMonitor(out / "routing", every=2)]
        strategy = ExpertParallelStrategy(expert_parallel=2, pretrained=folder / family)
        results["curve", family] = fit(family, model, rank, 4, callbacks, strategy=strategy, enable_checkpointing=True)
        save_pretrained(model, out / "model")
        results["experts held", family] = model.model.layers[0].mlp.experts.down_proj.to_local().shape
    return results


def refusal(call):
    with pytest.raises(ConfigError) as caught:
        call()
    return str(caught.value)


def on_two_ranks(folder):
    as_torchrun()
    rank, results = dist.get_rank(), {}
    for family, ranks in zip(FAMILIES, (2, 1), strict=True):
        strategy = ExpertParallelStrategy(ranks, pretrained=folder / family)
        resume = folder / f"{family}-run/step=2.ckpt"
        results["curve", family] = fit(family, on_meta(folder / family), rank, 2, resume=resume, strategy=strategy)
    strategy = ModelParallelStrategy(lambda model, _: shard(model, 2), data_parallel_size=2, tensor_parallel_size=1)
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    results["fabric"] = one_step(fabric.setup(stack()), microbatches(rank, 2), False)[1]
    torch.manual_seed(rank)
    with torch.device("meta"):
        empty = Stack()
    results["from meta"] = fit("deepseek_v3", empty, rank, 2, strategy=ExpertParallelStrategy(2))
    results["refusals"] = [
        refusal(lambda: shard(stack(), 3)),
        refusal(lambda: shard(stack(), 1 + rank)),
        refusal(lambda: shard(tiny_model(), 2)),
        refusal(lambda: shard(shard(stack(), 2), 2)),
        refusal(lambda: load_pretrained(shard(on_meta(folder / "qwen3_moe"), 2), folder / "deepseek_v3")),
        refusal(lambda: fit("qwen3_moe", on_meta(folder / "qwen3_moe"), rank, 2, strategy=ExpertParallelStrategy(2))),
        refusal(lambda: shard(attach(tiny_model()), 2).save_pretrained(folder / "never")),
    ]
    program = runpy.run_path(str(ROOT / "docs/examples/finetune_transformers.py"))
    paths = [str(folder / name) for name in ("with-tokenizer", "examples.jsonl", "example")]
    program["main"]([*paths, "--expert-parallel=2", "--steps=4", "--lr=0.01"])
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharding")
    for family in FAMILIES:
        model = tiny_model(family, tie_word_embeddings=family == "qwen3_moe")
        model.generation_config = transformers.GenerationConfig(eos_token_id=[2, 5])
        model.save_pretrained(folder / family, max_shard_size="50KB")
    tiny_model(vocab_size=300).save_pretrained(folder / "with-tokenizer")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(ROOT / "integration/release/stored/v1/import/tokenizer/tokenizer.json"), eos_token="<end>"
    )
    tokenizer.save_pretrained(folder / "with-tokenizer")
    examples = [{"prompt": f"What is {n} squared? ", "answer": str(n * n)} for n in range(16)]
    (folder / "examples.jsonl").write_text("".join(json.dumps(example) + "\n" for example in examples))
    return folder


@pytest.fixture(scope="module")
def four(folder):
    return run_ranks(4, on_four_ranks, folder)


@pytest.fixture(scope="module")
def two(folder, four):
    return run_ranks(2, on_two_ranks, folder)


@pytest.fixture(scope="module")
def alone(folder):
    models = {family: attach(tiny_class(family).from_pretrained(folder / family)).train() for family in FAMILIES}
    return {family: (fit(family, model), model) for family, model in models.items()}


def mean_curve(ranks, family):
    return torch.stack([results["curve", family] for results in ranks]).mean(0)


@pytest.mark.parametrize("family", FAMILIES)
def test_four_ranks_follow_the_curve_of_one_process_from_the_meta_device(four, alone, family):
    curve = alone[family][0]
    torch.testing.assert_close(mean_curve(four, family), curve, rtol=0, atol=1e-4)
    assert curve[-1] < curve[0] - 0.1 and four[0]["experts held", family] == (4, 32, 8)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_resume_the_run_of_four(two, alone, family):
    torch.testing.assert_close(mean_curve(two, family), alone[family][0][2:], rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_from_pretrained_loads_the_trained_model(folder, four, alone, family):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / f"{family}-run/model")
    assert relative_error(loaded(**batch()).logits, alone[family][1].eval()(**batch()).logits) < 1e-4


def test_the_saved_model_keeps_the_folders_generation_config(folder, four):
    assert transformers.GenerationConfig.from_pretrained(folder / "qwen3_moe-run/model").eos_token_id == [2, 5]


def test_fabric_gives_the_gradient_norm_of_one_process(two):
    assert relative_error(two[0]["fabric"], one_step(stack(), microbatches(), False)[1]) < 1e-5


def test_our_layer_trains_from_the_meta_device(two):
    curve = two[0]["from meta"]
    assert curve[0] < 6 and curve[-1] < curve[0]


def test_what_cannot_work_is_refused_on_every_rank(two):
    wanted = ["must divide", "differs", "attach", "already sharded", "lacks", "pretrained=", "on all ranks"]
    for results in two:
        assert [part for part, message in zip(wanted, results["refusals"], strict=True) if part not in message] == []


def test_the_manuals_program_trains_and_reports(folder, two):
    load = transformers.AutoModelForCausalLM.from_pretrained
    text = transformers.AutoTokenizer.from_pretrained(folder / "example/model")(
        "What is 9 squared? 81<end>", return_tensors="pt"
    )
    before, after = (
        load(folder / name)(text.input_ids, labels=text.input_ids).logits
        for name in ("with-tokenizer", "example/model")
    )
    end = text.input_ids[0, -1]
    assert after[0, -2].log_softmax(0)[end] > before[0, -2].log_softmax(0)[end] + 0.5
    assert "model.layers.1.mlp" in next((folder / "example").rglob("*.html")).read_text()


def lora_from_meta(folder):
    import peft

    as_torchrun()
    settings = peft.LoraConfig(r=2, target_modules=["o_proj"], modules_to_save=["gate"], **ON_EXPERTS)
    model, strategy = (
        peft.get_peft_model(on_meta(folder / "deepseek_v3"), settings),
        ExpertParallelStrategy(2, pretrained=folder / "deepseek_v3"),
    )
    curve = fit("qwen3_moe", model, dist.get_rank(), 4, strategy=strategy)
    save_pretrained(model, folder / "adapter")
    with torch.no_grad():
        return curve, model.eval()(**batch()).logits


@pytest.mark.slow
def test_lora_starts_on_the_meta_device_trains_and_reloads(folder):
    import peft

    curves, logits = zip(*run_ranks(4, lora_from_meta, folder), strict=True)
    curve, base = torch.stack(curves).mean(0), tiny_class("deepseek_v3").from_pretrained(folder / "deepseek_v3")
    assert relative_error(curve[0], base(**batch(ROWS)).loss) < 1e-5 and curve[-1] < curve[0] - 0.05
    loaded = peft.PeftModel.from_pretrained(base, folder / "adapter")
    assert relative_error(loaded(**batch()).logits, logits[0]) < 1e-5
    assert all(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)


def in_their_trainer(folder, world):
    if world > 1:
        as_torchrun()
    settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.5, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=ROWS // world // 2, gradient_accumulation_steps=2, use_cpu=True, **settings
    )
    model = attach(tiny_model("gpt_oss"), balance=BALANCE)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows(ROWS))
    trainer.add_callback(BalancingCallback(trainer))
    trainer.train()
    if world > 1:
        assert "shard" in refusal(
            lambda: BalancingCallback(transformers.Trainer(shard(attach(tiny_model())), arguments))
        )
    return model.state_dict()


@pytest.mark.slow
def test_their_trainer_on_two_ranks_takes_the_steps_of_one_process(tmp_path):
    found, expected = run_ranks(2, in_their_trainer, tmp_path, 2)[1], in_their_trainer(tmp_path, 1)
    start = tiny_model("gpt_oss").state_dict()
    for key in filter(lambda key: "mlp" in key, expected):
        assert relative_error(found[key] - start[key], expected[key] - start[key]) < 1e-4, key


def load_and_save(families, folder):
    logits = {}
    for family in families:
        with torch.device("meta"):
            model = attach(tiny_class(family)(tiny_class(family).config_class.from_pretrained(folder / family)))
        load_pretrained(shard(model, 2), folder / family)
        with torch.no_grad():
            logits[family] = model.eval()(**batch(), use_cache=False).logits
        save_pretrained(model, folder / f"{family}-saved")
    return logits


@pytest.mark.slow
def test_every_family_is_read_in_slices_and_saved_whole(tmp_path):
    from tests.transformers.test_families import ATTACHED

    for family in ATTACHED:
        tiny_model(family).save_pretrained(tmp_path / family)
    logits, wrong = run_ranks(4, load_and_save, ATTACHED, tmp_path)[-1], []
    for family in ATTACHED:
        plain, saved = (tiny_class(family).from_pretrained(tmp_path / name) for name in (family, f"{family}-saved"))
        same = all(torch.equal(tensor, saved.state_dict()[key]) for key, tensor in plain.state_dict().items())
        if not (same and relative_error(logits[family], plain(**batch(), use_cache=False).logits) < 1e-5):
            wrong.append(family)
    assert wrong == []
