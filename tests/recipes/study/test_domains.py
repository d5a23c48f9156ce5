import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from moe_plugin import ConfigError
from moe_plugin_recipes.study.domains import read_domains
from moe_plugin_recipes.study.settings import Scopes

LINES = [f"Document number {number}." for number in range(100)]


def read(*paths):
    return read_domains(Scopes(sequence_length=8, domains=tuple(map(str, paths))))


def test_a_domain_is_its_text_in_any_format(tmp_path):
    (tmp_path / "a.txt").write_text(text := "".join(f"{line}\n" for line in LINES))
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(text[:-1].encode()))
    (tmp_path / "c.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in LINES))
    pyarrow.parquet.write_table(pyarrow.table({"text": LINES}), tmp_path / "d.parquet")
    plain, *others = ((domain.train, domain.held_out) for domain in read(*sorted(tmp_path.iterdir())))
    assert others == [plain] * 3


def test_a_refusal_names_the_studys_key_and_the_path_as_given():
    with pytest.raises(ConfigError, match=r"^domains='my\.data\.path': no file"):
        read("my.data.path", "other")
