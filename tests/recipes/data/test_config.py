import pytest

from moe_plugin.errors import ConfigError
from moe_plugin_recipes.data import DataConfig


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("path", value) for value in ("", (), ("a", None), 7)],
        *[("weights", value) for value in ((1,), (1, 0), (1, -1), (1, float("nan")), (1, float("inf")), (1, "2"), 1)],
        ("tokenizer", " "),
        ("text_key", ""),
        *[("vocab_size", value) for value in (0, 2.5, 2**40)],
        *[("validation_fraction", value) for value in (0, 1, float("nan"), "0.1")],
        ("cache_dir", ""),
        *[("format", value) for value in ("csv", ("text",), None)],
        *[("validation_path", value) for value in ("", (), 7)],
    ],
)
def test_impossible_value_is_named_with_its_key(key, value):
    with pytest.raises(ConfigError) as caught:
        DataConfig(**{"path": ("a", "b"), key: value})
    assert str(caught.value).startswith(f"data.{key}={value!r}: ")


def test_lists_and_letter_case_make_no_difference():
    assert DataConfig(["a", "b"], [1, 2], "Bytes") == DataConfig(("a", "b"), (1.0, 2.0), "bytes")
