"""A team's own `pretrain_gpt.py`. It has its own flag, builds its own model, and knows nothing of the plugin."""

import functools

from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.spec_utils import import_module
from megatron.training import argument_utils, get_args, get_run_config, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss


def own_flags(parser):
    parser.add_argument("--team-scale", type=float)
    return parser


def model_provider(pre_process=True, post_process=True, vp_stage=None, config=None, pg_collection=None):
    args = get_args()
    config.moe_router_topk_scaling_factor = args.team_scale
    spec = import_module(args.spec) if args.spec else get_gpt_decoder_block_spec(config, False, "RMSNorm")
    return GPTModel(config, spec, 128, args.seq_length, pre_process, post_process, pg_collection=pg_collection)


def datasets(samples, vp_stage=None):
    return build_gpt_datasets(samples, vp_stage)


def forward_step(source, model):
    batch = next(source)
    losses = model(batch["tokens"], batch["position_ids"], batch.get("attention_mask"), labels=batch["labels"])
    return losses, functools.partial(language_model_loss, batch["loss_mask"])


if __name__ == "__main__":
    args = parse_and_validate_args(own_flags)
    data = argument_utils.gpt_data_config_from_args(args)
    set_run_config(argument_utils.pretrain_cfg_container_from_args(args, data_cfg=data))
    datasets.is_distributed = True
    pretrain(get_run_config(), datasets, ModelType.encoder_or_decoder, forward_step, model_provider=model_provider)
