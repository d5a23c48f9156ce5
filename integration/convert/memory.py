"""Peak resident memory of `moe-plugin convert` against the model's size: `python -m integration.convert.memory`."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from integration.convert.logits import SHORT
from integration.recipes.runs import train
from tests.recipes.convert.models import TEXT, save, tiny_model

WIDE = {"hidden_size": 512, "intermediate_size": 512, "num_experts": 16, "num_key_value_heads": 4}
# A child's `ru_maxrss` starts from its parent's, whereas this figure does not.
_SCRIPT = (
    "import sys; from moe_plugin_recipes.cli import main\n"
    "assert main(sys.argv[1:]) == 0; print(open('/proc/self/status').read())"
)


def peak_mib(*arguments):
    command = [sys.executable, "-c", _SCRIPT, "convert", *map(str, arguments)]
    status = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024


def measure(**fields):
    """In MiB. The source is a single file, and the export reads the checkpoint of a real run."""
    with tempfile.TemporaryDirectory() as name:
        root, model = Path(name), tiny_model("olmoe", **fields)
        sizes = {"model": model, "layer": model.model.layers[0]}
        sizes = {part: sum(weight.nbytes for weight in sizes[part].parameters()) / 2**20 for part in sizes}
        save(model, root / "source")
        del model
        sizes["import"] = peak_mib("import", root / "source", root / "imported")
        (root / "text.txt").write_text(TEXT * 200, encoding="utf-8")
        data = [f"data.path={root / 'text.txt'}", f"data.cache_dir={root / 'cache'}"]
        train(1, ["train", str(root / "imported" / "recipe.yaml"), *data, *SHORT.split(), "train.steps=1"])
        return sizes | {"export": peak_mib("export", root / "imported" / "run", root / "exported")}


if __name__ == "__main__":
    for fields in ({}, WIDE | {"num_hidden_layers": 2}, WIDE | {"num_hidden_layers": 16}):
        print(", ".join(f"{part} {size:.0f} MiB" for part, size in measure(**fields).items()), flush=True)
