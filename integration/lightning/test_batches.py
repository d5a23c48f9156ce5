"""Masks and labels, in the conventions of collators and of Megatron, through a real fit."""

import collections
import logging.handlers

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp

from integration.lightning.small import LENGTH, VOCABULARY, Cases, fit, small_module, text
from moe_plugin import ConfigError
from moe_plugin.lightning import GPTModule

one, two = Cases(1), Cases(2)
TEXT = text()
PADDING = torch.arange(LENGTH) >= torch.tensor([[5], [7]])
FUTURE = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)


class Watched(GPTModule):
    def on_fit_start(self):
        self.logits = []
        self.chunks[0].output_layer.register_forward_hook(lambda *call: self.logits.append(call[2][0].detach().clone()))


def step(batch, **settings):
    """The logged loss, each label's cross-entropy in float64, and the gradient of one step."""
    module = small_module(kind=Watched, **settings)
    loss = fit(module, [batch]).callback_metrics["loss"].item()
    gradient = torch.cat([parameter.main_grad.flatten() for parameter in module.parameters()])
    return loss, -module.logits[-1].double().transpose(0, 1).log_softmax(-1), gradient


def assert_close(actual, expected):
    assert (actual - expected).norm() < 1e-5 * expected.norm()


def assert_same_step(batch, reference, **settings):
    (loss, _, gradient), (expected_loss, _, expected) = step(batch, **settings), step(reference, **settings)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_close(gradient, expected)


def assert_loss_is_weighted_by(batch, weights):
    loss, surprises, _ = step(batch)
    losses = surprises.gather(2, TEXT["labels"][..., None])[..., 0]
    assert loss == pytest.approx(((losses * weights).sum() / weights.double().sum()).item(), rel=1e-5)


def assert_refused(batch, message, **settings):
    with pytest.raises(ConfigError, match=message):
        step(batch, **settings)


@one
def padding_masks_of_every_dtype_skip_the_padding():
    for dtype in (torch.bool, torch.uint8, torch.int64, torch.float32):
        assert_loss_is_weighted_by(TEXT | {"padding_mask": PADDING.to(dtype)}, ~PADDING)


@one
def padding_is_as_good_as_a_shorter_batch():
    padded = {name: ids.masked_fill(torch.arange(LENGTH) >= 6, -1) for name, ids in TEXT.items()}
    shorter = {name: ids[:, :6] for name, ids in TEXT.items()}
    assert_same_step(padded | {"padding_mask": (padded["tokens"] < 0).long()}, shorter)


@one
def labels_of_minus_100_are_skipped():
    assert_loss_is_weighted_by(TEXT | {"labels": TEXT["labels"].masked_fill(PADDING, -100).int()}, ~PADDING)


@one
def a_fractional_loss_mask_weighs_the_labels():
    weights = torch.rand(2, LENGTH, generator=torch.Generator().manual_seed(0)) / 20
    assert_loss_is_weighted_by(TEXT | {"loss_mask": weights}, weights)


@one
def the_scale_of_a_loss_mask_does_not_change_the_gradient():
    for per_token in (False, True):
        masks = [TEXT | {"loss_mask": ~PADDING * scale} for scale in (0.03, 1)]
        assert_same_step(*masks, calculate_per_token_loss=per_token)


@one
def an_attention_mask_marks_real_tokens():
    assert_same_step(TEXT | {"attention_mask": (~PADDING).long()}, TEXT | {"padding_mask": PADDING})


@one
def left_padding_is_hidden_from_attention():
    right = TEXT | {"attention_mask": ~PADDING}
    left = {name: torch.stack([value[0].roll(3), value[1].roll(1)]) for name, value in right.items()}
    assert_same_step(left, right)


@one
def input_ids_have_unshifted_labels():
    ids = TEXT["tokens"]
    collated = {"input_ids": ids, "labels": ids.masked_fill(PADDING, -100), "attention_mask": (~PADDING).long()}
    last = PADDING | PADDING.roll(-1, 1)
    by_hand = {"tokens": ids, "labels": ids.roll(-1, 1), "loss_mask": ~last, "padding_mask": PADDING}
    assert_same_step(collections.UserDict(collated), by_hand)


@one
def a_causal_mask_in_any_convention_changes_nothing():
    for mask in (FUTURE, (~FUTURE).long(), torch.zeros(2, 1, LENGTH, LENGTH).masked_fill(FUTURE, -torch.inf)):
        assert_same_step(TEXT | {"attention_mask": mask}, TEXT)


def by_document():
    document = torch.arange(LENGTH) // 4
    return TEXT | {"attention_mask": FUTURE | (document[:, None] != document)}


@one
def a_mask_by_document_keeps_documents_apart():
    other = by_document() | {"tokens": TEXT["tokens"].where(torch.arange(LENGTH) >= 4, 3)}
    first, second = step(by_document())[1], step(other)[1]
    assert_close(first[:, 4:], second[:, 4:])
    assert not torch.allclose(first[:, :4], second[:, :4])


@one
def a_mask_that_attention_would_ignore_is_refused():
    assert_refused(by_document(), "would ignore", masked_softmax_fusion=True)


@one
def masked_labels_do_not_reach_multi_token_prediction():
    prompt = torch.arange(LENGTH).expand(2, -1) < 5
    masked = TEXT | {"labels": TEXT["labels"].masked_fill(prompt, 7), "loss_mask": ~prompt}
    assert_same_step(masked, TEXT | {"labels": TEXT["labels"].masked_fill(prompt, -100)}, mtp_num_layers=1)


@one
def padding_ids_do_not_reach_multi_token_prediction():
    batches = [{name: ids.masked_fill(PADDING, pad) for name, ids in TEXT.items()} for pad in (1, 2)]
    assert_same_step(*(batch | {"padding_mask": PADDING} for batch in batches), mtp_num_layers=1)


@one
def a_microbatch_without_labels_adds_no_gradient():
    loss, _, gradient = step(TEXT | {"loss_mask": torch.zeros(2, LENGTH)}, mtp_num_layers=1, moe_aux_loss_coeff=0.0)
    assert loss == 0 and not gradient.any()


@one
def what_is_probably_a_mistake_is_told():
    logging.getLogger("moe_plugin").addHandler(handler := logging.handlers.BufferingHandler(100))
    step({"tokens": TEXT["tokens"], "labels": TEXT["tokens"], "padding_mask": PADDING.flip(1), "source": ["a", "b"]})
    told = " ".join(record.getMessage() for record in handler.buffer)
    assert "equals its own token" in told and "Attention sees padding" in told and "batch's source" in told


@one
def what_is_ambiguous_is_refused():
    for change, message in (
        ({"attention_mask": PADDING.long() + 1}, "attention_mask must be 0 at padding"),
        ({"attention_mask": PADDING, "padding_mask": PADDING}, "exactly where"),
        ({"attention_mask": torch.ones_like(FUTURE)}, "see later ones"),
        ({"loss_mask": torch.ones(LENGTH)}, r"loss_mask is \(8,\)"),
        ({"loss_mask": -torch.ones(2, LENGTH)}, "negative"),
        ({"labels": TEXT["labels"] + VOCABULARY}, "beyond vocab_size=32"),
        ({"cu_seqlens": torch.tensor([0, 4, 8])}, "documents would see each other"),
        ({"tokens": None, "input_ids": TEXT["tokens"]}, "if they are shifted"),
    ):
        assert_refused(TEXT | change, message)


def without_attention(spec):
    """Attention over context ranks needs Transformer Engine."""
    for layer in spec.layer_specs:
        layer.submodules.self_attention, layer.submodules.self_attn_bda = IdentityOp, IdentityFuncOp


@two
def context_ranks_with_uneven_masks_give_the_step_of_one_rank():
    batch = TEXT | {"loss_mask": (torch.arange(LENGTH) >= 3).expand(2, -1)}
    whole, cut = (step(batch, edit_spec=without_attention, context_parallel_size=size) for size in (1, 2))
    assert cut[0] == pytest.approx(whole[0], rel=1e-5)
    assert_close(cut[2], whole[2])
    assert_close(cut[1], whole[1][:, ([0, 1, 6, 7], [2, 3, 4, 5])[parallel_state.get_context_parallel_rank()]])


@two
def a_bad_batch_on_one_rank_stops_both():
    assert_refused(TEXT | {"padding_mask": PADDING * (1 + dist.get_rank())}, "padding_mask must be 1 at padding")


test_on_one_rank, test_on_two_ranks = one.test(), two.test()
