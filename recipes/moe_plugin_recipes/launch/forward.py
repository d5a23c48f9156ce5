"""The part of `pretrain_gpt.py` that Megatron's wheel lacks: from its data iterator to the model's call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import utils
from megatron.core.datasets.data_schedule import get_batch_on_this_rank_for_sequence_packing
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks, mtp_on_this_rank
from megatron.training import get_run_config, get_timers
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.losses import build_loss_func
from megatron.training.training import stimer, update_seqlen_stats_from_cu_seqlens
from megatron.training.utils import is_first_or_last_pipeline_stage

# The model's keywords, in the order in which Megatron's packing scheduler gives them.
_INPUTS = ("input_ids", "labels", "loss_mask", "attention_mask", "position_ids", "packed_seq_params", "padding_mask")
_FIELDS = ("tokens", *_INPUTS[1:5], "cu_seqlens", "cu_seqlens_padded", "max_seqlen", "local_cp_size")


def datasets(samples: Any, vp_stage: int | None = None) -> Any:
    return build_gpt_datasets(samples, vp_stage)


vars(datasets)["is_distributed"] = True  # Every rank calls it, and it decides who builds.


def embedding_ranks(pipeline: list[int]) -> list[int]:
    model, holders = get_run_config().model, {pipeline[0]}
    if len(pipeline) > 1:
        holders.update(get_mtp_ranks(pipeline, model.transformer))
        holders.update(pipeline[-1:] if model.share_embeddings_and_output_weights else ())
    return sorted(holders)


class ForwardStep:
    def __init__(self, has_prepass: bool) -> None:
        self.has_prepass = has_prepass

    @functools.cached_property
    def _loss(self) -> Callable[..., Any]:
        return build_loss_func(get_run_config())

    def __call__(self, source: Iterator[Any] | None, model: Any, return_schedule_plan: bool = False) -> tuple[Any, Any]:
        timer = get_timers()("batch-generator", log_level=2)
        timer.start()
        vp_stage, groups = (utils.get_attr_wrapped_model(model, name) for name in ("vp_stage", "pg_collection"))
        in_prepass = self.has_prepass and model.training and not torch.is_grad_enabled()
        with stimer(bdata=True):
            inputs = _next_inputs(source, vp_stage, groups, count_flops=not in_prepass)
        timer.stop()
        with stimer:
            output = (model.build_schedule_plan if return_schedule_plan else model)(**inputs)
        return output, functools.partial(self._loss, inputs["loss_mask"], model=model)


def _next_inputs(source: Any, vp_stage: int | None, groups: Any, count_flops: bool) -> dict[str, Any]:
    run = get_run_config()
    config, packed = run.model.transformer, run.data.has_cu_seqlens()
    chunks = config.virtual_pipeline_model_parallel_size
    predicts = mtp_on_this_rank(
        layout=config.pipeline_model_parallel_layout,
        mtp_num_layers=config.mtp_num_layers,
        ignore_virtual=False,
        vp_stage=vp_stage,
        pp_group=groups.pp,
        vp_size=chunks or 1,
    )
    if config.sequence_packing_scheduler is not None:
        values = get_batch_on_this_rank_for_sequence_packing(
            source, chunks, predicts, vp_stage, config.dynamic_context_parallel, groups, config
        )
        return dict(zip(_INPUTS, values, strict=False))
    inputs: dict[str, Any] = dict.fromkeys(_INPUTS)
    reads_tokens = predicts or is_first_or_last_pipeline_stage(vp_stage)
    if not (reads_tokens or packed):
        return inputs
    batch = _broadcast(source, groups, packed, predicts)
    if reads_tokens:
        by_sequence = run.data.use_per_sequence_balancing()
        batch = utils.get_batch_on_this_cp_rank(batch, False, groups.cp, use_per_sequence_balancing=by_sequence)
        inputs |= {name: batch[key] for name, key in zip(_INPUTS[:5], _FIELDS, strict=False)}
    if batch["cu_seqlens"] is not None:
        inputs["packed_seq_params"] = _packing(batch, config.max_seq_length_per_sample)
        if count_flops:
            update_seqlen_stats_from_cu_seqlens(batch["cu_seqlens"][0])
    if run.offline_distillation is not None:
        from megatron.training.distillation.logits_saver import get_logits_saver

        if saver := get_logits_saver():
            saver.set_current_cu_seqlens(getattr(inputs["packed_seq_params"], "cu_seqlens_q", None))
    return inputs


def _broadcast(source: Any, groups: Any, packed: bool, predicts: bool) -> dict[str, Any]:
    """Only a tensor group's first rank has an iterator."""
    run, batch = get_run_config(), {}
    config = run.model.transformer
    if groups.tp.rank() == 0:
        sample, device = next(source), "cuda" if torch.cuda.is_available() else "cpu"
        batch = {
            key: sample[key].to(device, non_blocking=True) if sample.get(key) is not None else None for key in _FIELDS
        }
    batch = utils.get_batch_on_this_tp_rank(
        batch,
        has_cu_seqlens=packed,
        dynamic_cp=False,
        create_attention_mask_in_dataloader=run.data.creates_attention_mask(),
        broadcast_src_rank=torch.distributed.get_global_rank(groups.tp, 0),
        broadcast_group=groups.tp,
        cp_size=config.context_parallel_size,
        tp_rank=groups.tp.rank(),
        micro_batch_size=run.train.micro_batch_size,
        seq_length=config.max_seq_length_per_sample,
        mtp_on_this_rank=predicts,
        pipeline_model_parallel_size=groups.pp.size(),
        is_pipeline_first_stage=groups.pp.rank() == 0,
        is_pipeline_last_stage=groups.pp.rank() == groups.pp.size() - 1,
    )
    return utils.flatten_batch_for_packed_sequences(batch)


def _packing(batch: dict[str, Any], length: int) -> PackedSeqParams:
    bounds, padded = (None if batch[key] is None else batch[key][0] for key in ("cu_seqlens", "cu_seqlens_padded"))
    # Megatron's own script gives attention the padded bounds in both places.
    attended, longest = bounds if padded is None else padded, int(batch["max_seqlen"])
    return PackedSeqParams("thd", attended, attended, padded, padded, longest, longest, tokens_per_sample=length)
