"""One step's data, and Megatron's own DDP, schedule and finalize run on it."""

from dataclasses import dataclass

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func

from integration.megatron.models import LENGTH, VOCABULARY, device

LOSS_DIVISOR = 16  # A constant, so that the task's loss is the same sum at any layout.


@dataclass(frozen=True)
class Batch:
    """A whole step on all ranks. Tensors are [microbatches, replicas, sequences, LENGTH]."""

    tokens: torch.Tensor
    labels: torch.Tensor
    padding: torch.Tensor | None
    loss_mask: torch.Tensor
    bounds: tuple[int, ...] | None  # of the documents in every sequence, if they are packed

    def places(self, context_rank, context_ranks):
        """The positions that one context rank holds: Megatron's zigzag over each document."""
        if context_ranks == 1:
            return torch.arange(LENGTH)
        bounds = torch.tensor(self.bounds or (0, LENGTH))
        parts = [document.chunk(2 * context_ranks) for document in torch.arange(LENGTH).split(bounds.diff().tolist())]
        return torch.cat([part for chunks in parts for part in (chunks[context_rank], chunks[-1 - context_rank])])


def make_batch(microbatches, padded=False, prompts=False, seed=0):
    """`padded` gives ragged sequences, a shard with only padding, and an empty microbatch on the last replica."""
    generator = torch.Generator().manual_seed(seed)
    shape = (microbatches, parallel_state.get_data_parallel_world_size(), 2, LENGTH)
    tokens, labels = torch.randint(VOCABULARY, (2, *shape), generator=generator)
    padding, loss_mask = None, torch.ones(shape)
    if padded:
        lengths = torch.randint(3, LENGTH + 1, (*shape[:3], 1), generator=generator)
        lengths[0, 0] = torch.tensor([[3], [4]])
        if microbatches * shape[1] > 2:
            lengths[-1, -1] = 0
        padding = torch.arange(LENGTH) >= lengths
        loss_mask[padding] = 0
    if prompts:
        loss_mask[..., :2] = 0
    return Batch(tokens, labels, padding, loss_mask, None)


def distributed(chunks, overlap=False):
    config = chunks[0].config
    settings = DistributedDataParallelConfig(overlap_grad_reduce=overlap, bucket_size=500 if overlap else None)
    wrapped = [DistributedDataParallel(config, settings, chunk) for chunk in chunks]
    config.finalize_model_grads_func = finalize_model_grads  # After the model is built, as Megatron's trainer does.
    if overlap:
        config.no_sync_func = wrapped[0].no_sync if len(wrapped) == 1 else [chunk.no_sync for chunk in wrapped]
    return wrapped


def microbatches_of(batch):
    """This rank's keyword arguments for the model, one mapping a microbatch."""
    context = parallel_state.get_context_parallel_group()
    places = batch.places(context.rank(), context.size())
    for index in range(len(batch.tokens)):
        fields = {
            "input_ids": batch.tokens,
            "position_ids": torch.arange(LENGTH).expand_as(batch.tokens),
            "labels": batch.labels,
            "loss_mask": batch.loss_mask,
            "padding_mask": batch.padding,
        }
        replica = parallel_state.get_data_parallel_rank()
        inputs = {k: v[index, replica][:, places].to(device()) for k, v in fields.items() if v is not None}
        if batch.bounds:
            bounds = torch.tensor(batch.bounds, dtype=torch.int32, device=device())
            inputs["packed_seq_params"] = PackedSeqParams("thd", bounds, bounds, bounds, bounds)
        yield inputs | {"attention_mask": None}


def run_schedule(model, batch, wrap=lambda schedule: schedule, task=1.0, forward_only=False):
    """One step's forwards and backwards. The last stage gets each microbatch's token losses."""
    config = model[0].config

    def forward_step(inputs, chunk):
        inputs = next(inputs)
        mask = inputs["loss_mask"].clone()

        def loss(token_losses):
            total, seen = task * (token_losses * mask).sum(), {"losses": token_losses.detach() * mask}
            return (total, mask.sum().int(), seen) if config.calculate_per_token_loss else (total / LOSS_DIVISOR, seen)

        return chunk(**inputs), loss

    for chunk in model:
        chunk.zero_grad_buffer()
    inputs = [microbatches_of(batch) for _ in model]
    seen = wrap(get_forward_backward_func())(
        forward_step_func=forward_step,
        data_iterator=inputs if len(model) > 1 else inputs[0],
        model=model,
        num_microbatches=len(batch.tokens),
        seq_length=LENGTH,
        micro_batch_size=batch.tokens.shape[2],
        forward_only=forward_only,
    )
    return [each["losses"] for each in seen]
