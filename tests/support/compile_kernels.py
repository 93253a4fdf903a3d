"""Compiles every Triton kernel for GPUs that are not there, from the same calls that would launch it.

python -m tests.support.compile_kernels CAPABILITY...    prints for each the kernels' names and shared memory, as JSON
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from evalkit_server.engine.attention import KVCache, Span
from evalkit_server.engine.cuda import fused_layers
from evalkit_server.engine.cuda.kernel_step import KernelStep

# Query heads, key heads and features: of Llama 3.1 8B, Qwen2.5 0.5B, Gemma 3, and the first again in float32.
HEADS = [
    (32, 8, 128, torch.bfloat16),
    (14, 2, 64, torch.float16),
    (8, 4, 256, torch.bfloat16),
    (32, 8, 128, torch.float32),
]


def kernels_for(capability):
    target, compiled = GPUTarget("cuda", capability, 32), []
    # Triton keeps a kernel's target for each device, so each capability is another device.
    absent = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(absent)
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *given, **named: compiled.append(kernel.warmup(*given, grid=grid, **named))
    )
    for heads, key_heads, features, dtype in HEADS:
        query, key = (torch.zeros(9, count, features, dtype=dtype) for count in (heads, key_heads))
        step = KernelStep.of(KVCache(2), [Span([0], 3, 1), Span([1], 0, 8)], [0], query.device)
        step.attend(query, key, key, None, None)
        fused_layers.rotate(query, key, query[:, 0], query[:, 0])
        fused_layers.gate(query[:, 0])
    assert {kernel.metadata.target for kernel in compiled} == {target}
    return [(kernel.name, kernel.metadata.shared) for kernel in compiled if kernel.asm["cubin"]]


if __name__ == "__main__":
    print(json.dumps({capability: kernels_for(int(capability)) for capability in sys.argv[1:]}))
