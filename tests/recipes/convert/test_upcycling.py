"""`convert upcycle` without training: transformers runs both the dense model and the export of its upcycled form."""

import json

import pytest
import torch

from tests.recipes.convert.models import DENSE, convert, load, save, tensors, tiny_model

TOKENS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))
TARGETS = {"llama": "mixtral", "mistral": "mixtral", "qwen2": "qwen2_moe", "qwen3": "qwen3_moe", "olmo2": "flex_olmo"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tiny_model("llama"), tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("shared", [0, 9])
@pytest.mark.parametrize("name", DENSE)
def test_the_upcycled_model_is_the_dense_one(name, shared, tmp_path):
    dense = tiny_model(name)
    options = ("--experts", 12, "--top-k", 3, "--shared-width", shared)
    assert convert("upcycle", save(dense, tmp_path / "dense"), tmp_path / "moe", *options) == 0
    assert convert("export", tmp_path / "moe", tmp_path / "out") == 0
    assert (load(tmp_path / "out")(TOKENS).logits - dense(TOKENS).logits).abs().max() < 1e-4
    assert shared or json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == TARGETS[name]


def test_the_seed_alone_decides_the_routers(llama, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert convert("upcycle", llama, tmp_path / name, "--experts", 4, "--top-k", 2, "--seed", seed) == 0
    a, b, c = (tensors(tmp_path / name / "weights") for name in "abc")
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    assert [key for key in a if not torch.equal(a[key], c[key])] == [key for key in a if "router" in key]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--experts 10 --top-k 5", "use --top-k 4 or --top-k 6 or --shared-width 3."),
        ("--experts 8 --top-k 4 --shared-width 6", "--top-k 3 or --top-k 6 or --shared-width 4 or --shared-width 8."),
        ("--experts 10 --top-k 4", "use --experts 8 or --experts 12."),
        ("--experts 0 --top-k 4", "use --experts 4."),
        ("--experts 8 --top-k 1", "gives the router no gradient; use --experts 16 --top-k 2"),
        ("--experts 8 --top-k 2 --shared-width 48", "between 0 and 46"),
        ("--experts 8192 --top-k 2", "between 1 and 4096"),
    ],
)
def test_sizes_that_do_not_fit_get_the_nearest_that_do(options, advice, llama, tmp_path, capsys):
    assert convert("upcycle", llama, tmp_path / "out", *options.split()) == 2
    assert advice in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_model_with_experts_is_sent_to_import(tmp_path, capsys):
    assert (
        convert("upcycle", save(tiny_model("olmoe"), tmp_path / "a"), tmp_path / "b", "--experts=4", "--top-k=2") == 2
    )
    assert "use convert import" in capsys.readouterr().err
