import logging
import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it must precede every import of one.
    os.environ.setdefault("TRITON_INTERPRET", "1")
torch.set_num_threads(1)
# NVIDIA's containers turn TF32 on, whose 11 bits cannot meet the fp32 tolerances. The variable is for child processes.
os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "0"
torch.backends.cuda.matmul.allow_tf32 = False
# The user's own tuned kernels would change what `auto` takes.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parent / ".test_cache")


@pytest.fixture(autouse=True)
def restored_loggers():
    """The commands set our loggers up for their whole process, which would hide later tests' records from `caplog`."""
    loggers = [logging.getLogger(name) for name in ("moe_plugin", "moe_plugin_recipes")]
    before = [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers]
    yield
    for logger, (level, handlers, propagate) in zip(loggers, before, strict=True):
        logger.setLevel(level)
        logger.handlers, logger.propagate = handlers, propagate


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
