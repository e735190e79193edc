"""Stacks large arrays with non-temporal stores, which go to memory without passing the cache.

An ordinary store first reads the line that it overwrites. That is a third of a copy's traffic, and
gains nothing for a batch that is larger than the cache and that another process will read. Neither
NumPy nor the C library makes such stores for arrays of a sample's size, so llvmlite compiles them.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec

from evenfeed.util.arrays import Array

# Smaller batches may still be in the cache when the trainer reads them.
_SMALLEST_BATCH = 4 << 20
_SMALLEST_ROW = 64 << 10
# Compiling takes about as long as copying this much, so short-lived workers do without.
_BYTES_BEFORE_COMPILING = 512 << 20
_LINE = 64

# This copies `bytes`, a positive multiple of a cache line, to an address that is one too.
_KERNEL = """
define void @copy(i64 %to, i64 %from, i64 %bytes) {
entry:
  br label %loop
loop:
  %done = phi i64 [0, %entry], [%next, %loop]
  %from.address = add i64 %from, %done
  %to.address = add i64 %to, %done
  %from.line = inttoptr i64 %from.address to <8 x i64>*
  %to.line = inttoptr i64 %to.address to <8 x i64>*
  %line = load <8 x i64>, <8 x i64>* %from.line, align 1
  store <8 x i64> %line, <8 x i64>* %to.line, align 64, !nontemporal !0
  %next = add i64 %done, 64
  %has.more = icmp ult i64 %next, %bytes
  br i1 %has.more, label %loop, label %exit
exit:
  ; Other cores could otherwise see later stores before these.
  fence seq_cst
  ret void
}
!0 = !{i32 1}
"""

# This is None except in a worker process, where it counts the bytes of large batches.
_copied: int | None = None


def enable() -> None:
    """This process makes batches for another one."""
    global _copied
    _copied = 0 if find_spec("llvmlite") else None


def stack_past_cache(arrays: Sequence[Array], out: Array) -> bool:
    """Copy each array to its row of `out`, if that is worthwhile. Returns whether it was."""
    global _copied
    if _copied is None or out.nbytes < _SMALLEST_BATCH or out.strides[0] < _SMALLEST_ROW:
        return False
    _copied += out.nbytes
    if _copied < _BYTES_BEFORE_COMPILING:
        return False
    layout = (out.shape[1:], out.dtype, True)
    if any((each.shape, each.dtype, each.flags.c_contiguous) != layout for each in arrays):
        return False

    try:
        copy = _compile()
    except Exception:
        # Another library may have brought an llvmlite of any age, and the loader needs none.
        _copied = None
        return False
    start = out.ctypes.data
    size = out.strides[0]
    for row, each in enumerate(arrays):
        target = start + row * size
        source = each.ctypes.data
        # Only whole cache lines can be stored in this way.
        head = -target % _LINE
        tail = size - (size - head) % _LINE
        copy(target + head, source + head, tail - head)
        if head:
            ctypes.memmove(target, source, head)
        if tail < size:
            ctypes.memmove(target + tail, source + tail, size - tail)
    return True


@cache
def _compile() -> Callable[[int, int, int], None]:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(features=features)
    compiler = llvm.create_mcjit_compiler(llvm.parse_assembly(_KERNEL), machine)
    compiler.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    function = signature(compiler.get_function_address("copy"))
    # The compiler owns the code, so it must live as long as the function.
    vars(function)["compiler"] = compiler
    return function
