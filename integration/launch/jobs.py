"""Small jobs of Megatron's own trainer, stock or through the launcher, for use inside `run_ranks`."""

import contextlib
import functools
import gc
import io
import logging
import os
import sys
import warnings
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
import yaml

from moe_plugin.megatron.compat.versions import has_trainer

if not has_trainer():
    pytest.skip("the launcher needs the trainer of Megatron-Core 0.21", allow_module_level=True)

from megatron.core import parallel_state
from megatron.core.datasets import utils as dataset_utils
from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
from megatron.core.enums import ModelType
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.training import argument_utils, checkpointing, get_run_config, pretrain, training
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import Callback
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss

from moe_plugin.megatron import run_on_cpu
from moe_plugin.notices import log_once
from moe_plugin_recipes.launch.run import launch
from moe_plugin_recipes.launch.settings import read_settings

MODEL = """--num-layers 2 --hidden-size 16 --num-attention-heads 2 --ffn-hidden-size 20 --num-experts 4
--moe-router-topk 2 --moe-ffn-hidden-size 12 --moe-token-dispatcher-type alltoall --swiglu --disable-bias-linear
--normalization RMSNorm --position-embedding-type rope --untie-embeddings-and-output-weights --init-method-std 0.2
--hidden-dropout 0 --attention-dropout 0 --seq-length 16 --max-position-embeddings 16 --micro-batch-size 2
--global-batch-size 8 --lr 0.003 --lr-decay-style constant --mock-data --tokenizer-type NullTokenizer --vocab-size 64
--num-workers 0 --eval-iters 0 --eval-interval 1000 --log-interval 100 --no-one-logger --transformer-impl local
--no-rope-fusion --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm"""
RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"


@dataclass
class Run(Callback):
    """Step → value. Only the last pipeline stage knows the loss."""

    loss: dict = field(default_factory=dict)
    grad_norm: dict = field(default_factory=dict)
    parts: set = field(default_factory=set)  # the class names of this rank's MoE layers and their parts
    gradients: dict = field(default_factory=dict)  # this rank's, of the last step
    biases: dict = field(default_factory=dict)  # this rank's, by name
    skipped: list = field(default_factory=list)
    printed: str = ""

    def on_train_start(self, context):
        layers = [module for chunk in context.model for module in chunk.modules() if hasattr(module, "router")]
        self.parts = {
            type(part).__name__ for each in layers for part in (each.router, each.token_dispatcher, each.experts)
        }

    def on_train_step_end(self, context):
        step = context.train_state.iteration + 1
        self.grad_norm[step] = float(context.grad_norm or 0)
        self.skipped += [step] * bool(context.skipped_iter)
        routers = [each for chunk in context.model for each in chunk.named_modules() if each[0].endswith(".router")]
        self.biases[step] = {
            name: router.state_dict().get("expert_bias", torch.zeros(0)).clone() for name, router in routers
        }
        self.gradients = {
            (index, name): parameter.main_grad.clone()
            for index, chunk in enumerate(context.model)
            for name, parameter in chunk.named_parameters()
            if hasattr(parameter, "main_grad")
        }
        if context.loss_dict:
            self.loss[step] = float(context.loss_dict["lm loss"])


@functools.cache
def _economize():
    """Most of a tiny job's time would go to collecting garbage, to shuffling, to YAML, and to the text for --help."""
    gc.freeze()
    MockGPTLowLevelDataset.size = 20
    yaml.SafeDumper, yaml.SafeLoader = yaml.CSafeDumper, yaml.CSafeLoader
    argument_utils.ArgumentGroupFactory._get_field_docstrings = lambda *_: {}


@contextlib.contextmanager
def fresh_trainer():
    """Several jobs share one process, which saves importing Megatron for each."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    log_once.cache_clear()
    _economize()
    if dist.get_backend() == "gloo":
        torch.cuda.is_available = lambda: False  # These ranks train on the CPU, on any machine.
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()), CUDA_DEVICE_MAX_CONNECTIONS="1")
    run, printed = Run(), io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            yield run
    except SystemExit as exit:
        assert not exit.code, f"{printed.getvalue()}{exit.code}"
    finally:
        run.printed = printed.getvalue()
        training.destroy_global_state()
        checkpointing._CHECKPOINT_VERSION = None


def ours(flags):
    words = f"{MODEL} {flags}".split()
    with fresh_trainer() as run:
        launch(words, read_settings(words), [run])
    return run


def dry_run(flags, ranks):
    words = f"{flags} --plugin dry_run=true".split()
    with fresh_trainer() as run:
        os.environ["WORLD_SIZE"] = str(ranks)
        launch(words, read_settings(words))
    return run.printed


def stock(flags):
    """What `pretrain_gpt.py` does for these small jobs, with none of the launcher's code."""
    with fresh_trainer() as run:
        if not torch.cuda.is_available():
            run_on_cpu()
        sys.argv = ["pretrain_gpt.py", *f"{MODEL} --distributed-backend {dist.get_backend()} {flags}".split()]
        args = parse_and_validate_args()
        data = argument_utils.gpt_data_config_from_args(args)
        set_run_config(argument_utils.pretrain_cfg_container_from_args(args, data_cfg=data))
        dataset_utils.compile_helpers = lambda: None
        datasets = lambda samples, vp_stage=None: build_gpt_datasets(samples, vp_stage)  # noqa: E731
        datasets.is_distributed = True
        pretrain(
            get_run_config(),
            datasets,
            ModelType.encoder_or_decoder,
            _forward,
            get_embedding_ranks=lambda ranks: sorted(
                {ranks[0], *get_mtp_ranks(ranks, get_run_config().model.transformer)}
            ),
            callbacks=[run],
        )
    return run


def _forward(source, model, return_schedule_plan=False):
    batch = [next(source) if source else {}]
    tensor = parallel_state.get_tensor_model_parallel_group()
    dist.broadcast_object_list(batch, group=tensor, group_src=0)
    batch = {key: value.to(next(model.parameters()).device) for key, value in batch[0].items()}
    inputs = map(batch.get, ("tokens", "position_ids", "attention_mask"))
    call = model.build_schedule_plan if return_schedule_plan else model
    output = call(*inputs, labels=batch.get("labels"), loss_mask=batch.get("loss_mask"))
    return output, functools.partial(language_model_loss, batch.get("loss_mask"))


def largest_gap(run, reference):
    """The largest relative difference in a step's loss or gradient norm."""
    pairs = [(run.loss, reference.loss), (run.grad_norm, reference.grad_norm)]
    return max(abs(mine[step] / theirs[step] - 1) for mine, theirs in pairs for step in mine)
