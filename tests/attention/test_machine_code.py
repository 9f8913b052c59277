"""What ptxas makes of the kernels on each card. These faults leave the results right, and can double the time."""

import importlib.metadata
import math

import pytest

from tests.machine_code import CARDS, Kernel, compile_for

REGISTERS_PER_MULTIPROCESSOR = 65536
# The prefill kernel's producer spills a little by design. When ptxas serialised the consumers, 800 bytes were spilled.
# Two thirds of the mma kernel's registers hold its accumulators, so it keeps some addresses on the stack.
MAX_SPILLED_BYTES = {"prefill": 512, "prefill_mma": 256}
# These take all 255 registers, and keep a few addresses on the stack. The loops over int8 tiles reload two.
MAX_SPILLED_BYTES_OF_CASE = {
    ("decode", "decode, latent"): 96,
    ("decode", "decode, latent, bf16"): 16,
    ("decode", "decode, latent, 128 heads"): 160,  # with the signs of its Hadamard transform
    ("decode", "decode, latent, 128 heads, bf16"): 16,
}


def is_installed(package):
    return any(importlib.metadata.distributions(name=package))


@pytest.fixture(scope="module", params=CARDS)
def card(request):
    if not any(is_installed(f"jax-cuda{version}-plugin") for version in (12, 13)):
        stop = pytest.fail if request.config.getoption("--require-ptxas") else pytest.skip
        stop("needs JAX's CUDA plugin and ptxas; run it under .ci/with-ptxas")
    return request.param


@pytest.fixture(scope="module")
def compilation(card):
    return compile_for(card)


def failing(compilation, is_fault):
    return {f"{kernel.name} in '{kernel.case}'": kernel.log for kernel in compilation.kernels if is_fault(kernel)}


def test_every_kernel_of_the_card_is_compiled(card, compilation):
    expected = {"append", "decode", "combine", "prefill_mma"} | ({"prefill"} if card == "H100" else set())
    assert {kernel.name for kernel in compilation.kernels} == expected


def test_no_wgmma_is_serialized(compilation):
    assert not failing(compilation, lambda kernel: kernel.serializes_wgmma)


def test_spills_are_small(compilation):
    def limit(kernel):
        return MAX_SPILLED_BYTES_OF_CASE.get((kernel.name, kernel.case), MAX_SPILLED_BYTES.get(kernel.name, 0))

    assert not failing(compilation, lambda kernel: kernel.spilled_bytes > limit(kernel))


def test_all_of_a_decode_kernels_thread_blocks_fit_in_the_registers_at_once(card, compilation):
    def overflows(kernel):
        threads = math.ceil(kernel.blocks / CARDS[card].multiprocessors) * kernel.threads
        allocated = math.ceil(kernel.registers / 8) * 8
        return kernel.name == "decode" and threads * allocated > REGISTERS_PER_MULTIPROCESSOR

    assert not failing(compilation, overflows)


def test_the_prefill_kernel_starts_with_the_registers_that_its_warpgroups_share_out(compilation):
    """With fewer, a consumer would wait for ever for its share. With more, the thread block would not fit."""
    assert not failing(compilation, lambda kernel: kernel.name == "prefill" and 3 * kernel.registers != 504)


def test_xla_has_no_warning_about_the_kernels(compilation):
    assert "mpmd_map" not in compilation.stderr  # its name for them


def test_a_log_of_ptxas_is_understood():
    log = """ptxas info    : (C7512) Potential Performance Loss: wgmma.mma_async instructions are serialized due to
        312 bytes stack frame, 836 bytes spill stores, 840 bytes spill loads
        ptxas info    : Used 168 registers, used 16 barriers"""
    kernel = Kernel("a case", "prefill", blocks=1, ptx="", log=log)
    assert (kernel.serializes_wgmma, kernel.spilled_bytes, kernel.registers) == (True, 836, 168)
