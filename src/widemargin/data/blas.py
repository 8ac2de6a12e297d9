"""SciPy's BLAS and LAPACK routines, for compiled code. They run without the GIL.

The arguments are Fortran's. An array stands for the address of its first element, so Fortran reads
a C-order matrix as its transpose: `LOWER` selects the upper triangle of a C-order array.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import get_cython_function_address, intrinsic

LOWER, RIGHT, TRANSPOSE, NO_TRANSPOSE, NON_UNIT = b"LRTNN"


def _bind_routine(library: str, name: str) -> Any:
    """Return an intrinsic that calls the routine and returns its last argument, LAPACK's `info`.

    The address is linked by name, since code that embeds one cannot be cached on disk.
    """
    symbol = f"widemargin_{name}"
    binding.add_symbol(symbol, get_cython_function_address(f"scipy.linalg.cython_{library}", name))

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = []
        for index, argument_type in enumerate(signature.args[0]):
            value = builder.extract_value(values[0], index)
            if isinstance(argument_type, types.Array):
                pointers.append(context.make_array(argument_type)(context, builder, value).data)
            else:  # in little-endian order, an int64 is also an int32 or a character
                with builder.goto_entry_block():
                    pointers.append(builder.alloca(value.type))
                builder.store(value, pointers[-1])
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        builder.call(builder.module.declare_intrinsic(symbol, fnty=function_type), pointers)
        return builder.load(pointers[-1])

    def call_routine(_: Any, *arguments: Any) -> Any:
        return arguments[-1](types.StarArgTuple(arguments)), generate_code

    return intrinsic(call_routine)


dgemm = _bind_routine("blas", "dgemm")
dgemv = _bind_routine("blas", "dgemv")
dsyrk = _bind_routine("blas", "dsyrk")
dtrsm = _bind_routine("blas", "dtrsm")
dtrsv = _bind_routine("blas", "dtrsv")
dpotrf = _bind_routine("lapack", "dpotrf")
