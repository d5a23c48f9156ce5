"""A small `GPTModule` and its Trainer, as a user's script builds them, for use inside `run_ranks`."""

import traceback

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from integration.ranks import run_ranks
from integration.recipes.runs import as_torchrun
from moe_plugin.lightning import GPTModule, MegatronStrategy
from moe_plugin.megatron import install
from tests.lightning.toy import trainer

VOCABULARY, LENGTH = 32, 8
SETTINGS = {
    "num_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_moe_experts": 4,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": 6,
    "moe_aux_loss_coeff": 0.1,
    "moe_token_dispatcher_type": "alltoall",
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "init_method_std": 0.2,
    "use_cpu_initialization": True,
    "transformer_impl": "local",
}


def small_module(optimizer=None, edit_spec=lambda spec: None, kind=GPTModule, **settings):
    config = TransformerConfig(**SETTINGS | settings)

    def build(vp_stage, **ends):
        torch.manual_seed(0)
        spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, vp_stage=vp_stage)
        edit_spec(spec)
        spec = install(spec, config)
        mtp = get_gpt_mtp_block_spec(config, spec, use_transformer_engine=False) if config.mtp_num_layers else None
        return GPTModel(config, spec, VOCABULARY, LENGTH, mtp_block_spec=mtp, **ends)

    options = optimizer or {"optimizer": "sgd", "lr": 1.0, "clip_grad": 0.0, "weight_decay": 0.0}
    return kind(config, build, OptimizerConfig(**options), decay_style="constant")


def fit(module, batches, *callbacks, steps=None, ckpt_path=None, **strategy):
    as_torchrun()
    options = {"devices": dist.get_world_size(), "max_steps": steps or len(batches), "use_distributed_sampler": False}
    fitter = trainer(*callbacks, strategy=MegatronStrategy(2, **strategy), max_epochs=-1, **options)
    fitter.fit(module, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=ckpt_path)
    return fitter


def text(rows=2, seed=0):
    ids = torch.randint(1, VOCABULARY, (rows, LENGTH + 1), generator=torch.Generator().manual_seed(seed))
    return {"tokens": ids[:, :-1], "labels": ids[:, 1:]}


def _outcomes(cases, folder):
    outcomes = {}
    for case in cases:
        try:
            case(*[folder / case.__name__] * case.__code__.co_argcount)
            outcomes[case.__name__] = None
        except (Exception, pytest.fail.Exception):
            outcomes[case.__name__] = traceback.format_exc()
    return outcomes


class Cases:
    """A decorator that collects functions, which run in one start of `world` ranks. `test` is then one test of each.

    A function with an argument gets a path of its own, the same on all ranks.
    """

    def __init__(self, world):
        self.world, self.cases, self.outcomes = world, [], None

    def __call__(self, case):
        self.cases.append(case)
        return case

    def test(self):
        @pytest.mark.parametrize("name", [case.__name__ for case in self.cases])
        def test(name, tmp_path):
            self.outcomes = self.outcomes or run_ranks(self.world, _outcomes, self.cases, tmp_path)
            failures = [outcomes[name] for outcomes in self.outcomes if outcomes[name]]
            assert not failures, failures[0]

        return test
