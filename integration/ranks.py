"""Runs a function on several real processes that meet through a file store."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

# Ranks fork from a server that has already imported the libraries, which saves ten seconds a rank.
# Not beside a GPU: importing Transformer Engine may start CUDA, which a forked process then cannot use.
_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_CONTEXT.set_forkserver_preload(["integration.preload"])
# Ranks over gloo are the same on every machine: they see no GPU, and run Triton kernels in the interpreter.
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def run_ranks(world, function, *args, timeout=500, backend="gloo", **kwargs):
    """Each rank's result of `function(*args, **kwargs)`. A failure or a hang on any rank fails the test.

    With NCCL, ranks beyond the number of GPUs share them. `backend=None` leaves the process group to `function`.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        call = (function, args, kwargs)
        ranks = [_CONTEXT.Process(target=_rank, args=(rank, world, backend, folder, call)) for rank in range(world)]
        try:
            with mock.patch.dict(os.environ, _NO_GPU if backend == "gloo" else {}):
                for process in ranks:
                    process.start()
            deadline = time.monotonic() + timeout
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    break
                assert multiprocessing.connection.wait(running, deadline - time.monotonic()), "the ranks hung"
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        assert not any(codes), f"exit codes {codes}\n" + "\n".join(
            p.read_text() for p in sorted(folder.glob("*.error"))
        )
        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(world)]


def _rank(rank, world, backend, folder, call):
    function, args, kwargs = call
    torch.set_num_threads(1)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Gloo's threads spin less when ranks share cores.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            if world > torch.cuda.device_count():
                shared = {"NCCL_HOSTID": f"rank{rank}", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
                os.environ.update(shared, NCCL_SOCKET_IFNAME="lo")
        if backend is not None:
            patience = datetime.timedelta(seconds=120)
            dist.init_process_group(backend, f"file://{folder}/store", patience, world, rank)
        torch.save(function(*args, **kwargs), folder / f"{rank}.result")
        if backend is not None:
            dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise SystemExit(1) from None
