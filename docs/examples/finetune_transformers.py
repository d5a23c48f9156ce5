"""Fine-tune a transformers MoE model on prompts and answers, under Lightning, with expert parallelism.

    torchrun --nproc-per-node 8 finetune_transformers.py MODEL_FOLDER examples.jsonl OUT --expert-parallel 8

Each line of examples.jsonl has a "prompt" and an "answer". OUT gets the model, checkpoints and a routing report.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from moe_plugin.lightning import ExpertParallelStrategy, LoadBalancing, RoutingMonitor, WindowLoader
from moe_plugin.transformers import attach, save_pretrained


class FineTuning(L.LightningModule):
    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__()
        self.arguments, self.tokenizer = arguments, AutoTokenizer.from_pretrained(arguments.model)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        with torch.device("meta"):  # The strategy shards the model, and then reads each rank's slices.
            self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(arguments.model), dtype="float32")
        attach(self.model)
        self.model.gradient_checkpointing_enable()

    def encode(self, example: dict[str, str]) -> dict[str, list[int]]:
        """Only the answer has labels. The prompt is still routed and balanced, and only padding is not."""
        prompt = self.tokenizer(example["prompt"]).input_ids
        answer = [*self.tokenizer(example["answer"], add_special_tokens=False).input_ids, self.tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    def train_dataloader(self) -> WindowLoader:
        examples = [self.encode(json.loads(line)) for line in self.arguments.examples.read_text("utf-8").splitlines()]
        collate = DataCollatorForSeq2Seq(self.tokenizer)  # It pads, and makes the attention mask.
        return WindowLoader(DataLoader(examples, 2, sampler=DistributedSampler(examples), collate_fn=collate))

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True, batch_size=1)
        return loss

    def routing_prepass(self, batch: dict[str, torch.Tensor]) -> None:
        self.model(batch["input_ids"], batch["attention_mask"], use_cache=False, logits_to_keep=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.arguments.lr)


def main(command: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "examples", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--expert-parallel", type=int, default=1)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=1e-5)
    arguments = parser.parse_args(command)
    out, devices = arguments.out, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = L.Trainer(
        strategy=ExpertParallelStrategy(arguments.expert_parallel, pretrained=arguments.model),
        devices=devices,
        num_nodes=int(os.environ.get("WORLD_SIZE", 1)) // devices,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
        max_steps=arguments.steps,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        default_root_dir=out,
        callbacks=[
            LoadBalancing("exact_global"),  # At the model's own coefficient.
            RoutingMonitor(out / "routing", every=2),
            ModelCheckpoint(out / "checkpoints", every_n_train_steps=50),
        ],
    )
    module = FineTuning(arguments)
    trainer.fit(module)
    save_pretrained(module.model, out / "model")
    if trainer.is_global_zero:
        module.tokenizer.save_pretrained(out / "model")
        subprocess.run([sys.executable, "-m", "moe_plugin_recipes", "report", out], check=True)


if __name__ == "__main__":
    main()
