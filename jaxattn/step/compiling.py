"""How XLA should compile a step for a GPU."""

import os

_OPTIONS: dict[str, str | bool] = {
    # XLA's own list, and WHILE. A loop outside the CUDA graph stops the GPU at each turn until the host has looked.
    # Inside, XLA loses the order around a loop whose condition launches no kernel, so ours all compute something.
    "xla_gpu_enable_command_buffer": "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE",
    # For few rows, cuBLAS streams weights faster, and adds the residual as it goes.
    "xla_gpu_enable_triton_gemm": False,
}


def compiler_options() -> dict[str, str | bool]:
    """The `compiler_options` for a `jax.jit` that holds steps. An option that `XLA_FLAGS` sets is left to it."""
    return {name: value for name, value in _OPTIONS.items() if f"--{name}=" not in os.environ.get("XLA_FLAGS", "")}
