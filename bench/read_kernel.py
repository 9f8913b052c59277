"""The bare read, as a Triton kernel."""

import torch
import triton
import triton.language as tl

BLOCKS = (4096, 8192, 16384)


@triton.jit
def _sum_blocks(x, sums, size, block: tl.constexpr):
    index = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + index, mask=index < size, other=0)))


def read(x: torch.Tensor, block: int) -> None:
    sums = x.new_empty(triton.cdiv(len(x), block))
    _sum_blocks[(len(sums),)](x, sums, len(x), block, num_warps=4 if block == 4096 else 8)
