"""Under the callbacks, non-finite router input is named, and reaches neither the bias nor a checkpoint."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from moe_plugin.balancing.finite import describe_non_finite
from moe_plugin.lightning import ExpertBiasUpdate, RoutingMonitor
from tests.lightning.toy import RATE, Toy, batches, loader, trainer

MESSAGE = r"Step 3 is not finite\. The router of moe got infinite or NaN input or weights for 5 tokens\."


def poisoned():
    data = batches(8)
    data[2, 0] = torch.inf
    return loader(data)


@pytest.mark.parametrize(("every", "stops_after"), [(1, 2), (5, 4), (50, 8)])
@pytest.mark.parametrize("monitored", [False, True])
def test_the_first_such_step_is_named_when_lightning_next_waits(every, stops_after, monitored, tmp_path):
    sound, module = Toy(), Toy()
    trainer(ExpertBiasUpdate(RATE), max_steps=2).fit(sound, poisoned())
    fit = trainer(ExpertBiasUpdate(RATE), *[RoutingMonitor(tmp_path)] * monitored, log_every_n_steps=every)
    with pytest.raises(FloatingPointError, match=MESSAGE):
        fit.fit(module, poisoned())
    assert fit.global_step == stops_after
    assert torch.equal(module.outcome[1], sound.outcome[1]) and sound.outcome[1].any()


@pytest.mark.parametrize("weights_only", [False, True])
def test_no_kind_of_checkpoint_is_saved_until_a_sound_one_is_loaded(weights_only, tmp_path):
    saver = ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=2, save_weights_only=weights_only, save_on_exception=True
    )
    module = Toy()
    with pytest.raises(FloatingPointError, match=MESSAGE):
        trainer(ExpertBiasUpdate(RATE), saver, enable_checkpointing=True).fit(module, poisoned())
    assert [path.name for path in tmp_path.iterdir()] == ["step=2.ckpt"]
    module.load_state_dict(torch.load(tmp_path / "step=2.ckpt")["state_dict"])
    assert all(value.isfinite().all() for value in module.state_dict().values())


def test_the_earliest_layer_is_named_whichever_stage_holds_it():
    sentence = describe_non_finite({"layers.0": 0, "layers.10": 7, "mtp.0": 7, "layers.9": 2})
    assert "of layers.9 " in sentence and sentence.endswith("2 tokens, as did 2 later layers.")
    assert describe_non_finite({"layers.0": 0}) is None
