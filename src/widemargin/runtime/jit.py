"""The project's Numba decorators. A function is compiled at its first call."""

from collections.abc import Callable
from typing import Any, cast

from numba import njit
from numba.extending import register_jitable

from widemargin.runtime.numba_internals import (
    NO_REFCOUNT_OPTIONS,
    enable_disk_cache,
    make_compilation_interruptible,
)

# Never fastmath=True: it assumes finite values, and C may be infinite.
JIT_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}}


def jit[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile an entry point that releases the GIL and is cached on disk where possible."""
    dispatcher = njit(nogil=True, no_cfunc_wrapper=True, **JIT_OPTIONS | options)(function)
    enable_disk_cache(dispatcher)
    make_compilation_interruptible(dispatcher)
    return cast(Function, dispatcher)


def jit_reassociate[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit`, but allow reassociation, so that LLVM can vectorise reductions.

    A reduction loop must not also write to an array. LLVM would select the summation order with a
    run-time alias check, and the result would then depend on the arrays' addresses.
    """
    return jit(function, fastmath={"contract", "reassoc", "nsz"})


def jit_no_refcount[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit`, but without atomic reference counts. The function cannot allocate arrays."""
    return jit(function, **NO_REFCOUNT_OPTIONS)


def jit_inline[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Inline a function into compiled callers. Python callers run it uncompiled."""
    return cast(Function, register_jitable(forceinline=True, **JIT_OPTIONS | options)(function))


def jit_inline_no_refcount[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_inline`, but without reference counts, which can cost more than a row's work."""
    return jit_inline(function, **NO_REFCOUNT_OPTIONS)
