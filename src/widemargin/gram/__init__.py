"""The kernel (Gram) matrix: computed in SIMD tiles, read from memory, or given by a function."""
