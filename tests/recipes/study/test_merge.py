import pytest

from moe_plugin_recipes.study import merge
from moe_plugin_recipes.study.settings import Merge


def test_figure_70_at_a_tenth_of_the_width():
    """The report's own surrogate, here for forward too. Its published values hold at any width."""
    shape = {"hidden_size": 256, "expert_width": 256, "shared_width": 128, "init_std": 0.01 * 10**0.5}
    found = merge.run(Merge(**shape, seeds=2, backward_seeds=1, backward_tokens=512)).values
    assert list(found) == ["olmo", "routed_unit_sum", "equal_branch_mass", "width_proportional"]
    assert found["olmo"]["sum_p_squared"] == pytest.approx(0.2589, abs=0.001)
    for metric, published in merge.PUBLISHED.items():
        assert [rule[metric] for rule in found.values()] == pytest.approx(published, abs=0.01), metric
    assert "published" not in found["olmo"]


@pytest.mark.parametrize("shared", [0, 160])
def test_another_shape_follows_equations_84_and_85(shared):
    k, width = 3, 48
    shape = {"hidden_size": 128, "expert_width": width, "shared_width": shared, "num_experts": 7, "top_k": k}
    found = merge.run(Merge(**shape, init_std=0.06, seeds=2, backward_seeds=2, backward_hidden_size=64)).values
    active = k * width + shared
    table_37 = [(k, 1), (1, 1), (0.5, 0.5), (k * width / active, shared / active)]
    for rule, (r, s) in zip(found.values(), table_37, strict=True):
        mean = (width * r + shared * s) / active
        rms = ((width * r**2 * rule["sum_p_squared"] + shared * s**2) / active) ** 0.5
        assert rule["sum_p_squared"] > 1.05 / k  # or Σp² would go untested
        for metric, expected in {"output_rms": rms, "mean_coefficient": mean, "cosine": mean / rms}.items():
            assert rule[f"predicted_{metric}"] == pytest.approx(expected, rel=1e-4)
            assert rule[metric] == pytest.approx(expected, rel=0.02)
        assert rule["input_grad_rms"] == pytest.approx(rms, rel=0.03)
        assert rule["routed_down_grad_rms"] == pytest.approx(r / k, rel=1e-4)
        assert rule.get("shared_down_grad_rms") == (pytest.approx(s, rel=1e-4) if shared else None)
