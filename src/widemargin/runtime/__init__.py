"""Infrastructure that is not specific to SVMs: JIT, SIMD, threads, devices and memory."""
