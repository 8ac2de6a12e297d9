"""Compile every Triton kernel for the compute capability given as the argument, with no GPU.

It is a script because a process that runs Triton's interpreter cannot also compile.
"""

import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from kernel_cases import CASES
from triton.backends.compiler import GPUTarget

from widemargin.gpu import DeviceRows, gram, scan
from widemargin.gpu.tensors import DeviceIndices
from widemargin.gram.base import RaggedIndices
from widemargin.solvers.smo.working_set import Variables

MAX_SHARED_BYTES = 101_376  # on consumer cards, which have the least


def compile_kernel(kernel, grid, *arguments, **options):
    binary = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=True, **options)
    assert binary.metadata.shared <= MAX_SHARED_BYTES
    print(kernel.fn.__name__, len(binary.asm["cubin"]), "mma" in binary.asm["ptx"])


def compile_tile_kernels(kernel, X, output_counts):
    matrix = DeviceRows(X, "cpu", 2**30).create_gram(kernel.expression())
    rows = DeviceIndices.from_host(RaggedIndices.from_array(np.arange(len(X))), matrix.device)
    for precision in (np.float32, np.float64):
        matrix.compute_block_on_device(rows, rows, 32, precision)
        for output_count in output_counts:
            weights = torch.ones((output_count, len(X)), dtype=torch.float64)
            matrix.multiply_on_device(rows, rows, weights, precision)


target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
gram.launch = scan.launch = compile_kernel
X = np.random.default_rng(0).random((20, 100))
compile_tile_kernels(CASES["rbf"][0], X, [1, 5])
# One formula with every metric and every function, including distances from differences.
everything = CASES["every function"][0] + CASES["custom root"][0] + CASES["chi-squared"][0]
compile_tile_kernels(everything, X[:, :5], [1])
variables = Variables(torch.tensor([0, 4]), *torch.zeros((5, 4), dtype=torch.float64))
with np.errstate(invalid="ignore"):  # no kernel runs, so the output is uninitialised
    scan.scan_violations(variables, 4)
scan.find_active_variables(variables, np.zeros(1), np.zeros(1))
