"""Jobs that time the peers under PyTorch: a bare read, and the kernels of `pip install flashinfer-python`.

Each is a CUDA graph of chained calls, at the fastest of its settings.
"""

import itertools
import statistics
from collections.abc import Callable

import numpy as np

from bench.shapes import Shape

CALLS = 32


def graph_us(call: Callable[[int], object]) -> float:
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call(0)
        stream.synchronize()
        graph.capture_begin()
        for i in range(CALLS):
            call(i)
        graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        for mark in marks:
            graph.replay()
            mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1e3 / CALLS


def bare_read(shape: Shape) -> Callable[[], dict]:
    """Sums as many contiguous bytes as the shape's 8-bit keys and values."""
    import torch

    from bench.read_kernel import BLOCKS, read

    for block in BLOCKS:
        read(torch.ones(2**20, dtype=torch.int32, device="cuda"), block)

    def measure() -> dict:
        copies = torch.randint(2**30, (shape.copies(1), shape.kv_bytes(1) // 4), dtype=torch.int32, device="cuda")
        return {"us": min(graph_us(lambda i, block=block: read(copies[i % len(copies)], block)) for block in BLOCKS)}

    return measure


def flashinfer_decode(kernel: str, cache_type: str, shape: Shape) -> Callable[[], dict]:
    """`kernel` is "xqa", "fa2", or "balanced" for `BatchAttention`, which evens out a ragged batch."""
    import flashinfer
    import torch

    dtype = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "int8": torch.int8}[cache_type]
    step = 1 / 32 if cache_type == "int8" else 1.0
    table, lengths = shape.page_table(), np.array(shape.lengths)
    pages, heads = int(table.max()) + 1, (shape.q_heads, shape.kv_heads)
    torch.cuda.init()

    def on_gpu(x: np.ndarray) -> "torch.Tensor":
        return torch.tensor(x, dtype=torch.int32, device="cuda")

    def decoder(q: "torch.Tensor", out: "torch.Tensor", layout: str, pdl: bool) -> Callable[[tuple], object]:
        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
        if kernel == "xqa":
            rows = on_gpu(np.maximum(table, 0)), on_gpu(lengths), int(lengths.max())
            scales = {"bmm1_scale": step * shape.head_dim**-0.5, "bmm2_scale": step}
            return lambda kv: flashinfer.decode.xqa_batch_decode_with_kv_cache(
                q, kv, workspace, *rows, **scales, out=out, kv_layout=layout, enable_pdl=pdl
            )
        pages = on_gpu(np.r_[0, (table >= 0).sum(1).cumsum()]), on_gpu(table[table >= 0])
        types = {"q_data_type": q.dtype, "kv_data_type": dtype}
        if kernel == "balanced":
            wrapper, rows = flashinfer.BatchAttention(layout), on_gpu(np.arange(len(lengths) + 1))
            wrapper.plan(rows, *pages, on_gpu(lengths), *heads, *[shape.head_dim] * 2, shape.page_size, **types)
            return lambda kv: wrapper.run(q, kv, out=out)
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, layout, False, True, backend="fa2")
        in_last_page = on_gpu((lengths - 1) % shape.page_size + 1)
        wrapper.plan(*pages, in_last_page, *heads, shape.head_dim, shape.page_size, **types, o_data_type=out.dtype)
        return lambda kv: wrapper.run(q, kv, out=out, enable_pdl=pdl)

    def error(q: "torch.Tensor", out: "torch.Tensor", kv: "torch.Tensor", layout: str) -> float:
        errors = []
        for row in shape.checked_rows():
            x = kv.view(torch.uint8)[:, on_gpu(table[row][table[row] >= 0])].view(dtype).double() * step
            k, v = (x.transpose(2, 3) if layout == "HND" else x).flatten(1, 2)[:, : lengths[row]]
            grouped = q[row].double().view(shape.kv_heads, -1, shape.head_dim)
            p = (torch.einsum("hgd,khd->hgk", grouped, k) * shape.head_dim**-0.5).softmax(-1)
            want = torch.einsum("hgk,khd->hgd", p, v).flatten(0, 1)
            errors.append(float((out[row] - want).norm() / want.norm()))
        return max(errors)

    def measure() -> dict:
        x = torch.randn(
            2, pages, shape.kv_heads * shape.page_size * shape.head_dim, device="cuda", dtype=torch.bfloat16
        )
        x = ((x / step).round().clamp(-127, 127) if cache_type == "int8" else x).to(dtype)
        copies = [x.clone() for _ in range(shape.copies(dtype.itemsize))]
        q = torch.randn(len(lengths), shape.q_heads, shape.head_dim, device="cuda", dtype=torch.bfloat16)
        results = []
        for layout, pdl in (("HND", True), ("NHD", True), ("HND", False)):
            axes = (shape.kv_heads, shape.page_size) if layout == "HND" else (shape.page_size, shape.kv_heads)
            caches, out = [y.view(2, pages, *axes, shape.head_dim) for y in copies], torch.full_like(q, torch.nan)
            decode = decoder(q, out, layout, pdl)
            us = graph_us(lambda i, decode=decode, caches=caches: decode(tuple(caches[i % len(caches)])))
            results.append({"us": us, "error": error(q, out, caches[0], layout), "layout": layout, "pdl": pdl})
        return min(results, key=lambda result: result["us"])

    return measure


def flashinfer_mla(shape: Shape) -> Callable[[], dict]:
    """Its Hopper kernel for a bfloat16 latent cache."""
    import torch
    from flashinfer import mla

    table, lengths, latent_dim = shape.page_table(), np.array(shape.lengths), shape.latent_dim
    scale, on_gpu = shape.head_dim**-0.5, {"device": "cuda", "dtype": torch.bfloat16}
    rows = np.arange(len(lengths) + 1), np.r_[0, (table >= 0).sum(1).cumsum()], table[table >= 0], lengths
    wrapper = mla.BatchMLAPagedAttentionWrapper(torch.zeros(256 << 20, dtype=torch.uint8, device="cuda"), backend="fa3")
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(*(torch.tensor(x, dtype=torch.int32, device="cuda") for x in rows)),
        num_heads=shape.q_heads,
        head_dim_ckv=latent_dim,
        head_dim_kpe=shape.head_dim - latent_dim,
        page_size=shape.page_size,
        causal=False,  # One token sees all keys either way.
        sm_scale=scale,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.bfloat16,
    )

    def error(q: "torch.Tensor", out: "torch.Tensor", cache: "torch.Tensor", row: int) -> float:
        k = cache[table[row][table[row] >= 0].tolist()].flatten(0, 1)[: lengths[row]].double()
        want = (q[row].double() @ k.T * scale).softmax(-1) @ k[:, :latent_dim]
        return float((out[row] - want).norm() / want.norm())

    def measure() -> dict:
        first = torch.randn(int(table.max()) + 1, shape.page_size, shape.head_dim, **on_gpu)
        caches = [first.clone() for _ in range(shape.copies(2))]
        q = torch.randn(len(lengths), shape.q_heads, shape.head_dim, **on_gpu)
        out = torch.full((*q.shape[:2], latent_dim), torch.nan, **on_gpu)
        us = graph_us(lambda i: wrapper.run(query=q, kv_cache=caches[i % len(caches)], out=out))
        return {"us": us, "error": max(error(q, out, first, row) for row in shape.checked_rows())}

    return measure
