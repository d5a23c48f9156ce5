"""Small real Megatron models, for use inside `run_ranks`."""

import contextlib
import logging
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

from moe_plugin.megatron import install, run_on_cpu
from moe_plugin.megatron.compat.latent_experts import latent_projections

HIDDEN, WIDTH, SHARED, EXPERTS, TOP_K, HEADS, VOCABULARY, LENGTH = 16, 12, 8, 8, 2, 2, 32, 16
_layout = {}


def device():
    return torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")


def start(tensor=1, pipeline=1, chunks=None, context=1, expert=1, expert_tensor=None):
    """Set up Megatron's process groups. `megatron_config` then describes this layout."""
    warnings.simplefilter("ignore")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    if device().type == "cpu":
        run_on_cpu()
    _layout.update(
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        virtual_pipeline_model_parallel_size=chunks,
        context_parallel_size=context,
        expert_model_parallel_size=expert,
        expert_tensor_parallel_size=expert_tensor or tensor,
    )
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**_layout, create_gloo_process_groups=False)
    seed(0)


def seed(number):
    torch.manual_seed(number)
    tensor_parallel.model_parallel_cuda_manual_seed(number)
    torch.manual_seed(number)  # On a CPU, the line above reseeds this generator too.


def megatron_config(**changes):
    settings = {
        "num_layers": 2,
        "hidden_size": HIDDEN,
        "ffn_hidden_size": 20,
        "num_attention_heads": HEADS,
        "num_moe_experts": EXPERTS,
        "moe_router_topk": TOP_K,
        "moe_ffn_hidden_size": WIDTH,
        "moe_shared_expert_intermediate_size": SHARED,
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": False,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "normalization": "RMSNorm",
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.3,
        "use_cpu_initialization": device().type == "cpu",
        "pipeline_dtype": torch.float32,
        "sequence_parallel": _layout["tensor_model_parallel_size"] > 1,
    }
    MoEAuxLossAutoScaler.main_loss_backward_scale = None  # Each case starts as a fresh process would.
    return TransformerConfig(**settings | _layout | changes)


class Norm(torch.nn.RMSNorm):
    """Megatron's own norm refuses sequence parallelism without Transformer Engine."""

    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


def moe_layer(config, options=None, router="auto", move=True):
    """The MoE layer alone: stock, or ours with `options`."""
    spec = get_moe_module_spec(use_te=False, num_experts=config.num_moe_experts, moe_grouped_gemm=False)
    with latent_projections(config):  # Stock needs Transformer Engine for them.
        layer = (spec if options is None else install(spec, options, router=router))(config=config)
    layer.set_layer_number(1)
    return layer.to(device()) if move else layer


def block_spec(config, attention=True, chunk=None):
    """Without Transformer Engine, attention refuses context parallelism and packed documents, so it can be left out."""
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm", vp_stage=chunk)
    spec.layer_norm = Norm
    for layer in spec.layer_specs:
        parts = layer.submodules
        parts.input_layernorm = parts.pre_mlp_layernorm = Norm
        if not attention:
            parts.input_layernorm, parts.self_attention, parts.self_attn_bda = IdentityOp, IdentityOp, IdentityFuncOp
    return spec


def gpt(config, options=None, attention=True, router="auto"):
    """This rank's model chunks: stock, or ours with `options`."""
    chunks = []
    count = config.virtual_pipeline_model_parallel_size
    for chunk in range(count) if count else [None]:
        spec = block_spec(config, attention, chunk)
        spec = spec if options is None else install(spec, options, router=router)
        mtp = get_gpt_mtp_block_spec(config, spec, False, vp_stage=chunk) if config.mtp_num_layers else None
        for layer in mtp.layer_specs if mtp else ():
            layer.submodules.enorm = layer.submodules.hnorm = layer.submodules.layer_norm = Norm
        model = GPTModel(
            config,
            spec,
            VOCABULARY,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
            position_embedding_type="none",
            mtp_block_spec=mtp,
            vp_stage=chunk,
        )
        chunks.append(model.to(device()))
    return chunks


def gradients_by_stock_name(module):
    gradients = {}
    for name, parameter in module.named_parameters():
        gradient = getattr(parameter, "main_grad", parameter.grad)
        gradient = torch.zeros_like(parameter) if gradient is None else gradient.clone()
        gradients[name] = gradient
    return gradients


@contextlib.contextmanager
def case(name):
    """Names the case in whatever fails inside."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"in case {name}")
        raise
