"""What a rank holds, reads and computes for a checkpoint, and what a resume brings back."""

import itertools
import sys

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallelConfig
from torch.utils._python_dispatch import TorchDispatchMode

from integration.lightning.small import Cases, fit, small_module, text
from moe_plugin import ConfigError
from moe_plugin.lightning import ExpertBiasUpdate
from moe_plugin.lightning.checkpoint import model_shards
from moe_plugin.megatron.checkpoint import conventions
from moe_plugin.megatron.checkpoint.optimizer_state import METADATA, parts_of

one, two = Cases(1), Cases(2)
BATCHES = [text(seed=seed) for seed in (0, 1, 2, 2)]  # Wherever a resumed loader restarts, it gets the last one.
SHARDED = {"lr": 0.01, "use_distributed_optimizer": True}
FP16 = {"fp16": True, "params_dtype": torch.float16}


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def assert_resumes_exactly(folder, build, **strategy):
    fit(whole := build(), BATCHES, **strategy)
    fit(build(), BATCHES[:2], **strategy).save_checkpoint(folder)
    fitter = fit(resumed := build(), BATCHES[2:], steps=4, ckpt_path=folder, **strategy)
    assert torch.equal(weights(resumed), weights(whole))
    return fitter


@one
def a_resume_goes_on_with_the_saved_loss_scale(folder):
    options = {"lr": 0.01, "initial_loss_scale": 4.0, "loss_scale_window": 1}
    fitter = assert_resumes_exactly(folder, lambda: small_module(options, **FP16))
    assert fitter.strategy.optimizer.inner.get_loss_scale() == 4 * 2**4


@one
def a_run_that_only_overflows_stops_once_the_scale_cannot_fall():
    module = small_module({"lr": 0.01, "initial_loss_scale": 2.0**16}, moe_aux_loss_coeff=1e9, **FP16)
    with pytest.raises(FloatingPointError, match=r"Step 17 overflowed fp16.* 17 in a row.* scale is 1. It cannot fall"):
        fit(module, 15 * BATCHES)


@one
def a_run_that_only_overflows_under_a_fixed_scale_stops():
    with pytest.raises(FloatingPointError, match="Step 10 overflowed"):
        fit(small_module({"lr": 0.01, "loss_scale": 2.0**40}, **FP16), 15 * BATCHES)


@one
def a_run_that_ends_without_an_update_fails():
    with pytest.raises(FloatingPointError, match=r"Step 12 .* without one update"):
        fit(small_module({"lr": 0.01, "initial_loss_scale": 2.0**40}, **FP16), 3 * BATCHES)


@one
def a_scale_that_starts_too_high_is_no_failure():
    optimizer = fit(small_module({"lr": 0.01}, **FP16), 6 * BATCHES).strategy.optimizer
    assert 0 < optimizer.updates < 14


def bias_of(module):
    return module.state_dict()["chunks.0.decoder.layers.0.mlp.router.expert_bias"]


@one
def a_bias_that_a_callback_moves_is_recorded(folder):
    fit(small_module(), BATCHES[:1], ExpertBiasUpdate(0.01)).save_checkpoint(folder)
    assert dist_checkpointing.load_content_metadata(str(folder))["moe_plugin"]["biased"]


@one
def a_bias_that_the_first_release_did_not_record_still_resumes(folder):
    released = {"version": 1, "score": "topk_softmax", "normalize": True, "routed_scale": 1, "shared_scale": 1}
    record = {"moe_plugin": released | {"biased": False, "stacked_experts": True}}
    fit(whole := small_module(), BATCHES, ExpertBiasUpdate(0.01))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conventions, "metadata_of", lambda chunks: record)
        fit(small_module(), BATCHES[:2], ExpertBiasUpdate(0.01)).save_checkpoint(folder)
    fit(resumed := small_module(), BATCHES[2:], ExpertBiasUpdate(0.01), steps=4, ckpt_path=folder)
    assert bias_of(whole).any() and torch.equal(bias_of(resumed), bias_of(whole))


def calls_during(action):
    """Python calls measure the work, and unlike time do not depend on the machine's load."""
    count = itertools.count()
    sys.setprofile(lambda *_: next(count))
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(count)


@one
def the_work_of_saving_and_loading_is_linear_in_the_experts(folder):
    work = []
    for experts in (8, 80):
        fitter = fit(small_module({"lr": 0.01}, num_layers=2, num_moe_experts=experts), BATCHES[:1])
        save = calls_during(lambda fitter=fitter: fitter.save_checkpoint(folder))
        work.append((save, calls_during(lambda fitter=fitter: fitter.strategy.load_checkpoint(folder))))
    assert all(large < 10 * small for small, large in zip(*work, strict=True))


@one
def shards_that_leave_a_gap_are_not_saved(folder):
    fitter = fit(module := small_module(), BATCHES[:1])
    experts = module.chunks[0].decoder.layers[0].mlp.experts
    whole = experts.sharded_state_dict

    def one_is_nobodys(**given):
        shards = whole(**given)
        next(shard for shard in shards.values() if shard.key.endswith("weight")).replica_id = (0, 0, 1)
        return shards

    experts.sharded_state_dict = one_is_nobodys
    with pytest.raises(ConfigError, match=r"linear_fc1\.weight overlap or leave a gap"):
        fitter.save_checkpoint(folder)
    assert not folder.exists()


class RemainderAdam(torch.optim.Optimizer):
    """The state and interface of Transformer Engine's precision-aware Adam, which cannot be installed without a GPU."""

    store_param_remainders = True

    def initialize_state(self, param, store_param_remainders):
        assert store_param_remainders
        kinds = {"exp_avg": torch.bfloat16, "exp_avg_sq": torch.bfloat16, "master_param": torch.int16}
        self.state[param] = {name: torch.zeros_like(param, dtype=dtype) for name, dtype in kinds.items()}

    def get_unscaled_state(self, param, name):
        return self.state[param][name] if name == "master_param" else self.state[param][name].float()

    def set_scaled_state(self, param, name, unscaled):
        assert unscaled.dtype == (torch.int16 if name == "master_param" else torch.float32)
        self.state[param][name].copy_(unscaled)


@one
def precision_aware_state_comes_back_with_its_dtypes(folder):
    def fitted():
        fitter = fit(small_module(SHARDED, bf16=True, params_dtype=torch.bfloat16), BATCHES[:1])
        (part,) = parts_of(fitter.strategy.optimizer.inner)
        part.config.use_precision_aware_optimizer = True
        vars(part.config)["use_precision_aware_optimizer_no_fp8_or_ds_fp8"] = True  # 0.21 derives this one.
        part.optimizer = RemainderAdam(
            [{"params": [p.bfloat16().detach() for p in g["params"]]} for g in part.param_groups], {}
        )
        return fitter, part.optimizer

    fitter, saved = fitted()
    for parameter in (p for group in saved.param_groups for p in group["params"]):
        saved.initialize_state(parameter, True)
        for tensor in saved.state[parameter].values():
            tensor.copy_(torch.randint(-30000, 30000, tensor.shape))
    fitter.save_checkpoint(folder)
    fitter, loaded = fitted()
    fitter.strategy.load_checkpoint(folder)
    torch.testing.assert_close(list(loaded.state.values()), list(saved.state.values()), rtol=0, atol=0)
    with pytest.raises(ConfigError, match="store_param_remainders=False cannot resume"):
        fit(small_module(SHARDED, bf16=True, params_dtype=torch.bfloat16), BATCHES, ckpt_path=folder)


@two
def slices_of_many_buckets_resume_exactly(folder):
    ddp = DistributedDataParallelConfig(overlap_grad_reduce=True, overlap_param_gather=True, bucket_size=250)
    assert_resumes_exactly(folder, lambda: small_module(SHARDED, num_layers=2), ddp=ddp)


@two
def megatrons_own_loader_finds_the_state_that_it_would_gather(folder):
    fitter = fit(module := small_module(SHARDED, num_layers=2), BATCHES[:2])
    fitter.save_checkpoint(folder)
    (part,) = parts_of(fitter.strategy.optimizer.inner)
    gathered = part.sharded_param_state_fully_reshardable(model_shards(module.chunks), False, METADATA)
    expected = {index: {name: s.data.clone() for name, s in state.items()} for index, state in gathered.items()}
    for shard in (shard for state in gathered.values() for shard in state.values()):
        shard.data.fill_(torch.nan)
    loaded = dist_checkpointing.load({"state": gathered}, str(folder))["state"]
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view and not result.is_meta:
            self.bytes = max(self.bytes, result.nbytes)
        return result


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


@two
def a_rank_holds_and_reads_its_own_share_of_the_optimizer(folder):
    fitter = fit(module := small_module(SHARDED, num_layers=4, moe_ffn_hidden_size=1024), BATCHES[:1])
    model = weights(module).nbytes
    with LargestTensor() as largest:
        fitter.save_checkpoint(folder)
        fitter.strategy.load_checkpoint(folder)
    assert largest.bytes < model / 4
    before = bytes_read()
    fitter.strategy.load_checkpoint(folder)  # The checksums are remembered by now.
    # All of the weights, and half of the optimizer's three copies of them. The rest is the index and file headers.
    assert 2.5 * model < bytes_read() - before < 3 * model


test_on_one_rank, test_on_two_ranks = one.test(), two.test()
