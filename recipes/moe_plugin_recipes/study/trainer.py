"""One small training run, driven by the plugin's `Step`."""

import copy
import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_plugin import MoE, MoEConfig, Routes, Step, record_routes
from moe_plugin.balancing.report import LayerReport
from moe_plugin.routing.scores import Scores, score_function
from moe_plugin_recipes.study.memory import require_memory
from moe_plugin_recipes.study.model import VOCABULARY, LanguageModel
from moe_plugin_recipes.study.settings import Training


@dataclass(frozen=True)
class Observed:
    """One layer on held-out text. Its T tokens are in the order of the sequences."""

    layer: MoE
    x: Tensor  # [T,H]
    routes: Routes


class Trainer:
    """AdamW, with a warm-up over a tenth of the steps and then a linear decay to a tenth of the rate."""

    def __init__(self, settings: Training, config: MoEConfig, seed: int) -> None:
        require_memory(_floats(settings, config), "the model's size, batch or eval_sequences")
        torch.set_num_threads(1)  # Operations this small gain little from more, and idle threads count as CPU time.
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.model = LanguageModel(settings, config)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
        self.settings, self.step = settings, Step(self.model)
        self.number = 0  # of steps taken
        self.seconds: list[float] = []  # of CPU time in each

    def train(self, microbatches: Tensor) -> dict[str, LayerReport]:
        """One optimizer step on `microbatches [M,B,S+1]`."""
        start = time.thread_time()
        self.optimizer.zero_grad()
        self.step.begin(len(microbatches), number=self.number)
        if self.step.needs_prepass:
            with self.step.prepass():
                for sequences in microbatches:
                    self.model(sequences)
        for sequences in microbatches:
            (self.model(sequences) / len(microbatches)).backward()
        self._require_finite(float(torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)))
        done = (self.number + 1) / self.settings.steps
        self.optimizer.param_groups[0]["lr"] = self.settings.lr * min(10 * done, 1.1 - done)
        self.optimizer.step()
        reports = self.step.end()
        self.number += 1
        self.seconds.append(time.thread_time() - start)
        return reports

    @torch.no_grad()
    def evaluate(self, sequences: Tensor) -> tuple[float, list[Observed]]:
        """The cross-entropy of `sequences [...,S+1]`, and what each layer did with them."""
        inputs: list[tuple[Any, Tensor]] = []
        hooks = [
            layer.register_forward_pre_hook(lambda layer, given: inputs.append((layer, given[0].flatten(0, 1))))
            for layer in self.model.moe
        ]
        with record_routes(self.model) as selections:
            loss = float(self.model(sequences.flatten(0, -2)))
        for hook in hooks:
            hook.remove()
        self._require_finite(loss)
        return loss, [
            Observed(layer, x, Scores.of(layer.router.logits(x), score_function(layer.config.score)).routes(experts))
            for (layer, x), (experts,) in zip(inputs, selections.values(), strict=True)
        ]

    def checkpoint(self) -> dict[str, Any]:
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "number": self.number}
        return copy.deepcopy(state)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.model.load_state_dict(checkpoint["model"])
        # The optimizer adopts the tensors that it is given, and another branch may start from them too.
        self.optimizer.load_state_dict(copy.deepcopy(checkpoint["optimizer"]))
        self.number = checkpoint["number"]

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise FloatingPointError(f"Training diverged at step {self.number}; lower lr={self.settings.lr}.")


def _floats(settings: Training, config: MoEConfig) -> int:
    hidden, width = config.hidden_size, config.expert_width
    parameters = hidden * (4 * hidden + 3 * (config.num_experts * width + config.shared_width))
    a_token = 12 * hidden + config.top_k * (hidden + 3 * width) + 4 * config.num_experts + VOCABULARY
    sequences = max(settings.layers * settings.batch, settings.eval_sequences * (len(settings.domains) or 4))
    return 4 * settings.layers * parameters + sequences * settings.sequence_length * a_token
