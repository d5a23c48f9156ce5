"""Compile what the public functions would launch on a GPU, without one, and print a JSON line for each kernel.

    python tests/kernels/compile_kernels.py [CASE ...]

The tensors live on the meta device, so shapes are real and any read by the host would raise. Only the driver is a
stand-in: arguments, descriptors and launch choices pass through the package's code and Triton's own specialisation.
Triton cannot compile in a process that interprets, so TRITON_INTERPRET must be unset.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_plugin_kernels import (
    Activation,
    Kernels,
    Peers,
    lending,
    library,
    pull_rows,
    routed_experts,
    shared_expert,
    sort_slots,
    triton_ops,
)
from moe_plugin_kernels.matrices import Matrices
from moe_plugin_kernels.rule import Rule
from moe_plugin_kernels.triton_ops import launch


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    hidden: int
    width: int
    experts: int
    top_k: int
    main_grad: torch.dtype | None = None
    capability: int = 90
    tf32: bool = False
    score: str = "softmax"
    groups: tuple[int, int, int] = (1, 1, 1)
    every_router: bool = False  # also those without padding or losses, for a replay, and for the instance scope
    lending_ranks: int = 0  # If given, only lending's kernels are compiled.
    only_router: bool = False  # with the quantile rule's histogram, and for each way to weigh and to choose
    activation: str = "swiglu"
    separate: bool = False  # one matrix an expert
    biases: bool = False
    transposed: bool = False
    candidate: str = "triton"


FINE = torch.bfloat16, 2048, 1024, 64, 8
GPT_OSS = Case(torch.bfloat16, 2880, 2880, 32, 4, activation="quick_geglu clamp=7.0 offset=1.0", biases=True)
AS_STORED = replace(GPT_OSS, activation=f"{GPT_OSS.activation} interleaved", transposed=True)  # by transformers
CASES = {
    "bf16": Case(torch.bfloat16, 2560, 2560, 48, 4, main_grad=torch.float32),
    "bf16-fine": Case(torch.bfloat16, 2048, 1024, 64, 8, score="topk_softmax"),
    "bf16-finest": Case(torch.bfloat16, 2048, 512, 256, 8, score="sigmoid", groups=(8, 4, 2)),
    "fp16": Case(torch.float16, 2048, 512, 256, 1),
    "fp32": Case(torch.float32, 2048, 1024, 64, 8),
    "bf16-unaligned": Case(torch.bfloat16, 1001, 333, 7, 3, main_grad=torch.bfloat16),
    "bf16-ragged-edges": Case(torch.bfloat16, 2888, 1416, 512, 16, main_grad=torch.bfloat16, every_router=True),
    "bf16-widest": Case(torch.bfloat16, 512, 256, 4096, 64),
    "bf16-narrow": Case(torch.bfloat16, 64, 24, 1, 2),
    "tf32": Case(torch.float32, 2048, 1024, 64, 1, main_grad=torch.float32, tf32=True),
    "lending": Case(torch.bfloat16, 2048, 1024, 128, 8, lending_ranks=8),
    "lending-widest": Case(torch.bfloat16, 1001, 333, 4096, 8, lending_ranks=256),
    "router": Case(torch.bfloat16, 0, 0, 384, 6, score="sqrtsoftplus", only_router=True),
    "router-groups": Case(torch.bfloat16, 0, 0, 256, 8, score="sqrtsoftplus", groups=(8, 4, 2), only_router=True),
    "router-widest": Case(torch.bfloat16, 0, 0, 4096, 64, score="sqrtsoftplus", only_router=True),
    "router-narrow": Case(torch.bfloat16, 0, 0, 3, 2, only_router=True),
    "router-sigmoid": Case(torch.bfloat16, 0, 0, 896, 16, score="sigmoid", only_router=True),
    "bf16-ampere": Case(torch.bfloat16, 2048, 1024, 64, 8, main_grad=torch.float32, capability=80),
    "bf16-ada": Case(torch.bfloat16, 2048, 1024, 160, 6, capability=89, groups=(8, 3, 1)),
    "bf16-blackwell": Case(torch.bfloat16, 2048, 1024, 64, 8, main_grad=torch.float32, capability=100),
    "bf16-ampere-large": Case(*FINE, capability=80, candidate="triton_128x128x32"),
    "bf16-paired": Case(*FINE, main_grad=torch.float32, candidate="triton_128x128x64_tma"),
    "bf16-wide": Case(*FINE, candidate="triton_128x256x64_tma"),
    "bf16-separate": Case(*FINE, separate=True),
    "bf16-geglu": Case(*FINE, activation="geglu"),
    "bf16-squared-relu": Case(*FINE, activation="squared_relu"),
    "bf16-clamped": Case(*FINE, activation="swiglu clamp=10.0"),
    "bf16-situ": Case(*FINE, activation="situ_glu gate_cap=4.0 up_cap=25.0"),
    "bf16-gpt-oss": GPT_OSS,
    "bf16-gpt-oss-as-stored": AS_STORED,
    "bf16-gpt-oss-lent": replace(AS_STORED, separate=True),
    "bf16-gpt-oss-ampere": replace(AS_STORED, capability=80),
    "bf16-gpt-oss-blackwell": replace(AS_STORED, capability=100),
    "bf16-geglu-blackwell": Case(*FINE, activation="geglu", capability=100),
    "fp32-gpt-oss": replace(AS_STORED, dtype=torch.float32),
    "bf16-transposed": Case(*FINE, transposed=True),
    "bf16-transposed-biases": replace(GPT_OSS, transposed=True),
    "bf16-interleaved": Case(*FINE, activation="swiglu interleaved"),
}


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_lending(case, tokens):
    ranks, local = case.lending_ranks, case.experts // case.lending_ranks
    lending.plan_loans(meta(ranks, local, dtype=torch.int64), meta(ranks, dtype=torch.int64), tokens, "triton")
    peers = Peers((meta(2**40, dtype=torch.uint8),) * ranks, meta(ranks, dtype=torch.int64))
    weights, gradients = (meta(local, case.hidden, case.width, dtype=dtype) for dtype in (case.dtype, torch.float32))
    wanted = meta(ranks, local, dtype=torch.bool)
    lending.push_matrices(Matrices([weights]), peers, wanted, 0, case.dtype, "triton")
    lending.add_peer_matrices(Matrices(gradients.unbind()), peers, wanted, 128 * tokens, torch.float32, "triton")
    lending.clear_matrices(gradients, wanted[0], "triton")


def run_router(case, tokens):
    logits, bias = meta(tokens, case.experts, dtype=torch.float32), meta(case.experts, dtype=torch.float32)
    padding, experts = meta(tokens, dtype=torch.bool), meta(tokens, case.top_k, dtype=torch.int64)
    for normalize, forced, score in ((True, None, case.score), (False, experts, "topk_softmax")):
        rule = Rule(case.top_k, case.score, normalize, 2.5, *case.groups, True, True)
        weights = library.route(logits, bias, padding, forced, *rule, "triton")[1]
        library.route_backward(logits, experts, weights, bias, bias[0], case.score, normalize, 2.5, "triton")
        library.count_needed_biases(logits, bias, experts, score, 1000, "triton")


def run_layer(case, tokens, rows):
    if case.only_router:
        run_router(case, tokens)
        return
    if case.lending_ranks:
        run_lending(case, tokens)
        return
    rule = Rule(case.top_k, case.score, case.top_k > 1, 2.5, *case.groups, True, True)
    logits, bias = meta(tokens, case.experts, dtype=torch.float32), meta(case.experts, dtype=torch.float32)
    experts, weights, *_ = library.route(logits, bias, meta(tokens, dtype=torch.bool), None, *rule, "triton")
    library.route_backward(logits, experts, weights, bias, bias[0], rule.score, rule.normalize, 2.5, "triton")
    counts, sums = meta(case.experts, dtype=torch.int64), meta(case.experts, dtype=torch.float64)
    for loss, earlier, each in ((sums, counts, 8), (sums[0], None, None)):
        triton_ops.add_loss(sums[:2], loss, sums[0], counts, earlier, sums[0], each, torch.float32)
    if case.every_router:
        for forced, by_scores in ((None, None), (experts, logits)):
            library.route(logits, bias, None, forced, *Rule(case.top_k), "triton")
            library.route_backward(logits, experts, weights, by_scores, None, "softmax", True, 1.0, "triton")
    slots = sort_slots(experts, case.experts, rows, backend="triton")
    position = slots.position
    x = meta(tokens, case.hidden, dtype=case.dtype)
    height = Activation.parse(case.activation).halves * case.width
    w1 = meta(case.experts, height, case.hidden, dtype=case.dtype)
    w2 = meta(case.experts, case.hidden, case.width, dtype=case.dtype)
    options = {"kernels": Kernels.all(case.candidate, "triton"), "activation": case.activation}
    if case.biases:
        options |= {name: w[:, :, 0].contiguous().requires_grad_() for name, w in (("b1", w1), ("b2", w2))}
    shared = w1[0], w2[0]
    if case.transposed:
        w1, w2, options["transposed"] = w1.mT.contiguous(), w2.mT.contiguous(), True
    operands = [t.requires_grad_() for t in (x, weights, w1, w2)]
    if case.main_grad:
        # One view into DDP's buffer is aligned, and one is not.
        w1.main_grad = meta(*w1.shape, dtype=case.main_grad)
        w2.main_grad = meta(w2.numel() + 1, dtype=case.main_grad)[1:].view(w2.shape)
    matrices = [w.unbind()[::-1] if case.separate else w for w in (w1, w2)]
    out = routed_experts(x, weights, *matrices, slots, main_grad=case.main_grad is not None, **options)
    torch.autograd.grad(out, operands, torch.empty_like(out))
    torch.autograd.grad(shared_expert(x, *shared, activation=case.activation, backend="triton"), x, out)
    if case.main_grad:  # inference needs one more kernel, which some of the cases suffice to cover
        with torch.no_grad():
            routed_experts(*operands, slots, **options)

    peers = Peers((meta(2**40, dtype=torch.uint8),) * 2, meta(2, dtype=torch.int64))
    for width, dtype, index, addend in (
        (case.hidden, case.dtype, position, x),
        (1, torch.int32, position[:, :1], None),
    ):
        pull_rows(peers, index, index, start=128 * tokens**2, width=width, dtype=dtype, backend="triton", addend=addend)


def check_descriptors(kernel, arguments):
    """The conditions under which cuTensorMapEncodeTiled accepts a descriptor at launch."""
    descriptors = [a for a in arguments if isinstance(a, TensorDescriptor)]
    for descriptor, layout in zip(descriptors, getattr(kernel.metadata, "tensordesc_meta", None) or [], strict=True):
        size, box = layout["elem_size"], layout["block_size"]
        assert len(box) == len(descriptor.shape) <= 5 and max(box) <= 256 and box[-1] * size % 16 == 0
        assert all(0 < extent < 2**31 for extent in descriptor.shape)
        assert all(stride * size % 16 == 0 and stride * size < 2**40 for stride in descriptor.strides[:-1])


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage, sass = (
            subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)
            for option in ("-res-usage", "-sass")
        )
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name.lstrip("_"),
        "shared": kernel.metadata.shared,
        "threads": 32 * kernel.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        # ptxas sometimes reserves a few bytes of stack that no instruction touches.
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]) if re.search(r"\b(STL|LDL)\b", sass) else 0,
        "scratch": kernel.metadata.global_scratch_size,
        "wgmma": "wgmma.mma_async" in ptx,
        # A product stays in flight while the next is issued, unless Triton or ptxas had to serialise them.
        # Two do, where a step has two.
        "wgmma_overlaps": bool(re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x[12]", sass)),
        "tf32": bool(re.search(r"mma\S*\.tf32", ptx)),
        "tma_loads": "UTMALDG" in sass,
        "prefetches": "CCTL.E.PF2" in sass,
        "async_copies": "LDGSTS" in sass,
        "tensor_cores": bool(re.search(r"\b(HMMA|HGMMA|UTCHMMA)", sass)),
        "wide_loads": bool(re.search(r"LDG\.E\.128", sass)),
        # Not ATOMS, by which ptxas itself allocates Blackwell's tensor memory.
        "atomics": bool(re.search(r"\b(ATOM|ATOMG|RED|REDG|UTMAREDG)\.", sass) or re.search(r"\s(atom|red)\.", ptx)),
    }


def cpu_seconds():
    """With those of ptxas. They are a cold compile's only if TRITON_CACHE_DIR is empty."""
    return sum(os.times()[:4])


def compile_case(case):
    driver = SimpleNamespace(
        get_current_device=lambda: case.capability,  # Triton keeps a target and a cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", case.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch.hardware = lambda device: launch.Hardware(hopper=case.capability == 90, multiprocessors=132)
    torch.backends.cuda.matmul.allow_tf32 = case.tf32
    kernels, seconds = {}, {}

    def compile_instead_of_launching(function, grid):
        def compile_only(*arguments, **options):
            assert 0 < grid[0] < 2**31 and all(0 < extent < 2**16 for extent in grid[1:]), grid
            start = cpu_seconds()
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            check_descriptors(kernel, arguments)
            kernels[id(kernel)] = kernel
            seconds.setdefault(id(kernel), round(cpu_seconds() - start, 2))

        return compile_only

    JITFunction.__getitem__ = compile_instead_of_launching
    run_layer(case, 16384, 16384 * case.top_k)
    first = set(kernels)
    # Triton specialises integers on being 1, on dividing by 16 and on needing 64 bits.
    for tokens, rows in ((1, 1), (17, 4099), (4096, 2**24)):
        run_layer(case, tokens, rows)
    return [
        describe(kernel) | {"recompiled": key not in first, "seconds": seconds[key]} for key, kernel in kernels.items()
    ]


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        for facts in compile_case(CASES[name]):
            print(json.dumps({"case": name, "capability": CASES[name].capability} | facts), flush=True)
