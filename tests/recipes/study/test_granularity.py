import itertools

import pytest
import torch
import torch.nn.functional as F

from moe_plugin import MoE, MoEConfig, replay_routes
from moe_plugin_recipes.study.granularity import arm_configs
from moe_plugin_recipes.study.model import LanguageModel
from moe_plugin_recipes.study.settings import Granularity
from moe_plugin_recipes.study.specialisation import domain_counts, output_similarity, route_overlap, specialisation


def test_all_arms_cost_the_same():
    configs = arm_configs(Granularity(num_experts=7, top_k=4, expert_width=30, split=3))
    assert [(c.num_experts, c.top_k, c.expert_width, c.shared_width) for c in configs.values()] == [
        (7, 4, 30, 0),
        (6, 3, 30, 30),
        (21, 12, 10, 0),
        (18, 9, 10, 30),
    ]


def test_the_model_cannot_see_its_targets():
    settings = Granularity(hidden_size=16, sequence_length=8)
    model, logits = LanguageModel(settings, settings.layer()), []
    model.head.register_forward_hook(lambda *call: logits.append(call[-1][0]))
    for text in (b"abcdefghi", b"abcdXYZhi"):
        model(torch.tensor([list(text)]))
    assert ((logits[0] - logits[1]).abs().amax(1) > 1e-5).tolist() == [False] * 4 + [True] * 4


def test_specialisation_runs_from_no_relation_to_separate_experts():
    assert specialisation(torch.tensor([[6.0, 2, 0]] * 3)) == pytest.approx(0, abs=1e-6)
    assert specialisation(torch.tensor([[3.0, 1, 0, 0], [0, 0, 2, 2]])) == pytest.approx(1)
    assert specialisation(torch.tensor([[2.0, 2, 0], [0, 2, 2]])) == pytest.approx(0.5)


def test_route_overlap_is_the_mean_over_pairs_of_tokens():
    torch.manual_seed(0)
    experts = torch.rand(3, 5, 7).topk(3).indices
    common = [
        len(set(a) & set(b)) / 3
        for first, second in itertools.combinations(experts.tolist(), 2)
        for a, b in itertools.product(first, second)
    ]
    assert route_overlap(domain_counts(experts.flatten(0, 1), 3, 7), 3) == pytest.approx(sum(common) / len(common))


def test_output_similarity_is_the_mean_over_pairs_of_experts():
    torch.manual_seed(0)
    layer, x, outputs = MoE(MoEConfig(4, 3, 4, 1, normalize=False)), torch.randn(6, 4), []
    for expert in range(4):
        with replay_routes(layer, {"": [torch.full((6, 1), expert)]}), torch.no_grad():
            outputs.append(layer(x))
    cosines = torch.stack([F.cosine_similarity(a, b, eps=0) for a, b in itertools.combinations(outputs, 2)])
    assert output_similarity(layer.experts, x) == pytest.approx(float(cosines.mean()), abs=1e-5)
