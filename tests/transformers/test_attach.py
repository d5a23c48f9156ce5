"""What an attached model does: losses, biases, replay, and everything that worked on it before."""

import copy
import pickle

import peft
import pytest
import torch
import transformers

from moe_plugin import Balance, ConfigError, Step, record_routes, replay_routes
from moe_plugin.diagnostics import Monitor, read_routing
from moe_plugin.transformers import attach, detach
from tests.kernels.oracle import DEVICE
from tests.transformers.families import EXPERTS, TOP_K, batch, gradients, relative_error, routers_of, tiny_model


def stepped(model, *batches):
    step = Step(model)
    step.begin(len(batches))
    for inputs in batches:
        (model(**inputs).loss / len(batches)).backward()
    return step.end()


def switch_loss(affinities, experts):
    """N·Σ f·P of one balance batch, in float64."""
    shares = experts.flatten().bincount(minlength=EXPERTS) / experts.numel()
    return EXPERTS * (shares * (affinities / affinities.sum(1, keepdim=True)).mean(0)).sum()


def oracle_gradients(family, inputs, groups, coeff):
    """The untouched model's, with a balance loss for each list of token indices in `groups`."""
    model, seen = tiny_model(family), []
    for router in routers_of(model).values():
        router.register_forward_hook(lambda _, __, output: seen.append(output))
    loss = model(**inputs).loss
    for logits, _, experts in seen:
        affinities = logits.double().sigmoid() if family == "deepseek_v3" else logits.double().softmax(1)
        loss = loss + coeff * sum(switch_loss(affinities[rows], experts[rows]) for rows in groups) / len(groups)
    loss.backward()
    return gradients(model)


def assert_same(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert relative_error(actual[name], expected[name]) < tolerance, name


def padded():
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[0, :3] = mask[1, 10:] = 0
    return batch() | {"attention_mask": mask}


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_balance_gradient_leaves_padding_out(family, reentrant):
    model = attach(tiny_model(family), balance={"coeff": 0.5})
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    stepped(model, padded())
    assert_same(gradients(model), oracle_gradients(family, padded(), [list(range(3, 22))], 0.5))


def test_position_ids_separate_packed_documents():
    inputs = batch() | {"position_ids": torch.tensor([[*range(5), *range(7)], [*range(12)]])}
    model = attach(tiny_model(), balance=Balance("instance", 0.5))
    stepped(model, inputs)
    documents = [list(range(5)), list(range(5, 12)), list(range(12, 24))]
    assert_same(gradients(model), oracle_gradients("qwen3_moe", inputs, documents, 0.5))


def test_a_recompute_takes_its_own_forwards_mask_and_routes():
    model = attach(tiny_model())
    model.gradient_checkpointing_enable()
    step = Step(model)
    step.begin(2)
    with record_routes(model) as routes:
        losses = [model(**padded()).loss, model(**batch(seed=1)).loss]
    for router in routers_of(model).values():
        router.weight.data.neg_()  # It would now select other experts.
    sum(losses).backward()
    for name, report in step.end().items():
        assert torch.equal(report.requested, torch.cat([routes[name][0][3:22], routes[name][1]]).flatten().bincount())


def test_attach_alone_leaves_the_models_own_loss_and_its_bias():
    plain, model = tiny_model(output_router_logits=True), attach(tiny_model(output_router_logits=True))
    expected, output = plain(**batch()), model(**batch())
    torch.testing.assert_close((output.loss, output.router_logits), (expected.loss, expected.router_logits))
    biased = attach(tiny_model("deepseek_v3"))
    stepped(biased, batch())
    torch.testing.assert_close(biased.state_dict(), tiny_model("deepseek_v3").state_dict(), rtol=0, atol=0)


def test_our_loss_replaces_the_models_own_at_the_same_strength(caplog):
    """With one layer, transformers' pooled loss is ours."""
    settings = {"num_hidden_layers": 1, "output_router_logits": True, "router_aux_loss_coef": 0.3}
    plain, model = tiny_model(**settings), attach(tiny_model(**settings), balance={"scope": "local"})
    plain(**batch()).loss.backward()
    stepped(model, batch())
    assert_same(gradients(model), gradients(plain))
    assert "balance.coeff=0.6" in caplog.text and model.config.router_aux_loss_coef == 0.3
    torch.testing.assert_close(detach(model)(**batch()).loss, plain(**batch()).loss)


def test_a_model_that_reads_its_coefficient_from_its_config_saves_it_unchanged(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 96, "hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    text |= {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "router_aux_loss_coef": 0.3, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    task, with_own = (model(**batch(), output_router_logits=asked).loss for asked in (False, True))
    attach(model, balance={"scope": "local"}).save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).text_config.router_aux_loss_coef == 0.3
    assert with_own > task + 0.1
    for each in (model, copy.deepcopy(model)):
        torch.testing.assert_close(each(**batch(), output_router_logits=True).loss, task)
        torch.testing.assert_close(detach(each)(**batch(), output_router_logits=True).loss, with_own)


@pytest.mark.parametrize("family", ["deepseek_v3", "ernie4_5_moe", "minimax_m2"])
def test_the_models_own_bias_moves_in_fp32_and_is_saved(family, tmp_path):
    model = attach(tiny_model(family), bias={"rate": 1e-4})
    before = {key: value.clone() for key, value in model.state_dict().items() if "correction_bias" in key}
    reports = stepped(model.bfloat16(), batch())
    model.save_pretrained(tmp_path)
    after = type(model).from_pretrained(tmp_path, dtype=torch.float32).state_dict()
    for (key, bias), report in zip(before.items(), reports.values(), strict=True):
        wanted = 1e-4 * (report.requested.float().mean() - report.requested).sign()
        torch.testing.assert_close((after[key] - bias).flatten(), wanted, rtol=0, atol=1e-8)


def test_generate_gives_the_same_tokens():
    prompts = {key: value[:, :9] for key, value in padded().items() if key != "labels"}
    plain, model = tiny_model().eval(), attach(tiny_model().eval())
    assert torch.equal(*(each.generate(**prompts, max_new_tokens=4, do_sample=False) for each in (plain, model)))


def test_detach_leaves_nothing_behind():
    def everything(model):
        return [
            (name, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for name, m in model.named_modules()
        ]

    model = tiny_model("deepseek_v3")
    before, logits = everything(model), tiny_model("deepseek_v3")(**batch()).logits
    assert everything(detach(attach(model))) == before
    assert torch.equal(model(**batch()).logits, logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(duplicate):
    model = attach(tiny_model("deepseek_v3"), balance={"coeff": 0.5})
    other = duplicate(model)
    stepped(other, padded())
    assert gradients(model) == {}
    assert_same(gradients(other), oracle_gradients("deepseek_v3", padded(), [list(range(3, 22))], 0.5))


@pytest.mark.slow
def test_a_compiled_model_has_the_same_gradients():
    model = attach(tiny_model(num_hidden_layers=2), balance={"coeff": 0.5})
    stepped(torch.compile(model, backend="eager"), padded())
    assert_same(gradients(model), oracle_gradients("qwen3_moe", padded(), [list(range(3, 22))], 0.5))


@pytest.mark.parametrize(
    ("family", "changes", "experts"),
    [
        *[("gpt_oss", {"swiglu_limit": 0.5}, experts) for experts in ("torch", "grouped_mm")],
        pytest.param("gpt_oss", {"swiglu_limit": 0.5}, "triton", marks=pytest.mark.slow),
        ("nemotron_h", {"moe_latent_size": 8}, "torch"),
    ],
)
def test_clamps_and_latent_experts_run_on_our_kernels(family, changes, experts):
    device = DEVICE if experts == "triton" else "cpu"
    plain, model = (tiny_model(family, **changes).to(device) for _ in range(2))
    for each in (plain, attach(model, experts=experts)):
        each(**{key: value.to(device) for key, value in batch().items()}).loss.backward()
    assert any("experts.down_proj" in name for name in gradients(model))
    assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_autocast_gives_the_untouched_models_logits(family):
    plain, model = tiny_model(family, num_hidden_layers=1), attach(tiny_model(family, num_hidden_layers=1))
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(model(**batch()).logits, plain(**batch()).logits) < 2e-2


@pytest.mark.parametrize("family", ["qwen3_moe", "ergo"])
def test_capacity_drops_what_exceeds_it_and_padding_takes_none(family):
    model = attach(tiny_model(family), capacity={"policy": "expert", "factor": 0.5, "max_tokens": 24})
    for report in stepped(model, padded()).values():
        assert report.requested.sum() == 19 * TOP_K
        assert torch.equal(report.kept, report.requested.clamp(max=3))


def test_a_dropped_route_adds_no_bias():
    capacity = {"policy": "expert", "factor": 0.5, "max_tokens": 24}
    ours, theirs = (attach(tiny_model("gpt_oss"), capacity=capacity, experts=name) for name in ("auto", "transformers"))
    for model in (ours, theirs):
        stepped(model, padded())
    assert_same(gradients(ours), gradients(theirs))


@pytest.mark.parametrize("layers", [2, 3])
def test_a_rollout_engines_routes_are_replayed(layers):
    """Some engines list the MoE layers, and others all layers."""
    model = attach(tiny_model("deepseek_v3", num_hidden_layers=3, first_k_dense_replace=1))
    routes = torch.rand(24, layers, EXPERTS).topk(TOP_K).indices.int()
    routes[:3] = -1
    with replay_routes(model, routes.numpy()):
        reports = stepped(model, padded())
    for report, experts in zip(reports.values(), routes[3:22, -2:].unbind(1), strict=True):
        assert torch.equal(report.requested, experts.flatten().bincount(minlength=EXPERTS))


def test_replayed_weights_are_the_routers_for_those_experts():
    model, seen = attach(tiny_model(norm_topk_prob=True)), []
    routes = torch.rand(24, 2, EXPERTS).topk(TOP_K).indices
    model.model.layers[1].mlp.gate.register_forward_hook(lambda _, __, output: seen.extend(output))
    with replay_routes(model, routes):
        model(**batch())
    torch.testing.assert_close(seen[1], seen[0].gather(1, routes[:, 1]).softmax(1))


@pytest.mark.parametrize("family", ["qwen3_moe", "ergo"])
def test_the_monitor_records_the_routes(family, tmp_path):
    model, monitor = attach(tiny_model(family)), Monitor(tmp_path, every=1)
    monitor.attach(model)
    reports = stepped(model, padded())
    monitor.end_step(1)
    monitor.close()
    record = read_routing(tmp_path)
    assert [layer.name for layer in record.layers] == list(reports) == list(routers_of(model))
    assert record["requested"][0].tolist() == [report.requested.tolist() for report in reports.values()]


@pytest.mark.parametrize("attach_first", [True, False])
def test_lora_on_the_experts_trains_saves_and_reloads(attach_first, tmp_path):
    def adapted(model):
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        settings = {"target_modules": ["q_proj"], "target_parameters": targets, "modules_to_save": ["gate"]}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))

    plain, model = (
        adapted(tiny_model()),
        adapted(attach(tiny_model())) if attach_first else attach(adapted(tiny_model())),
    )
    plain.load_state_dict(model.state_dict())
    plain(**padded()).loss.backward()
    reports = stepped(model, padded())
    assert sorted(int(report.requested.sum()) for report in reports.values())[-2:] == [19 * TOP_K] * 2
    assert any("experts.lora_A" in name for name in gradients(model))
    assert_same(gradients(model), gradients(plain))
    torch.optim.SGD(model.parameters(), 0.5).step()
    model.save_pretrained(tmp_path)
    logits = model(**batch()).logits
    assert relative_error(logits, plain(**batch()).logits) > 1e-2
    for base in (tiny_model(), attach(tiny_model())):
        assert relative_error(peft.PeftModel.from_pretrained(base, tmp_path)(**batch()).logits, logits) < 1e-5


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3_moe", {"top_k": 4}, "top_k is the model's"),
        ("qwen3_moe", {"balanse": {}}, "Did you mean balance"),
        ("qwen3_moe", {"bias": {"rate": 0.1}}, "needs a selection bias"),
        ("deepseek_v3", {"balance": {"scope": "exact_global"}}, "balance.coeff has no default"),
        ("ergo", {"experts": "triton"}, "each has a norm"),
        ("llama", {}, "LlamaForCausalLM has no MoE block"),
    ],
)
def test_what_cannot_work_is_refused(family, options, message):
    with pytest.raises(ConfigError, match=message):
        attach(tiny_model(family), **options)


@pytest.mark.parametrize("use", [Step, lambda model: record_routes(model).__enter__()])
def test_a_model_that_is_not_attached_is_refused(use):
    with pytest.raises(ConfigError, match="attach"):
        use(tiny_model())


def test_a_model_that_shares_the_config_keeps_its_own_experts():
    model = tiny_model()
    other = transformers.Qwen3MoeForCausalLM(model.config)
    logits = other(**batch()).logits
    attach(model)
    assert torch.equal(other(**batch()).logits, logits)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_our_experts_hold_at_most_half_as_much_for_backward(family, implementation):
    def held(model):
        block, storages = model.model.layers[0].mlp, {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            block(torch.randn(1, 256, 32, requires_grad=True))
        weights = {weight.untyped_storage().data_ptr() for weight in block.parameters()}
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    plain, model = (tiny_model(family, num_experts_per_tok=4) for _ in range(2))
    plain.set_experts_implementation(implementation)
    assert held(attach(model)) <= held(plain) / 2
