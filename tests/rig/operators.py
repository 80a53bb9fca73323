"""Speeds up the commonest operators in Triton's interpreter, which works out their types anew at every call.

The first call with each kind of operands goes through Triton. If NumPy alone gives the same, later ones skip Triton.
"""

import numpy as np
from triton.language import constexpr, tensor
from triton.runtime.interpreter import TensorHandle

_ARITHMETIC = {"add": np.add, "radd": np.add, "sub": np.subtract, "mul": np.multiply, "rmul": np.multiply}
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal}
_INTEGERS = {"int32", "int64", int}


def speed_up():
    """Call it once the interpreter has patched the language."""
    for name in _ARITHMETIC | _LOGIC | _COMPARISONS:
        setattr(tensor, f"__{name}__", _remembering(name, getattr(tensor, f"__{name}__")))


def _remembering(name, by_triton):
    shortcuts = {}

    def operate(left, right, **options):
        value = right.value if type(right) is constexpr else right
        if type(value) is tensor:
            operand, right_kind = value.handle.data, _kind(value)
        elif type(value) is int and abs(value) < 1 << 31:
            operand, right_kind = value, (int,)
        else:
            return by_triton(left, right, **options)
        key = _kind(left), right_kind
        if shortcut := shortcuts.get(key):
            compute, first = shortcut
            result = object.__new__(tensor)
            vars(result).update(
                vars(first), handle=TensorHandle(compute(left.handle.data, operand), first.handle.dtype)
            )
            return result
        result = by_triton(left, right, **options)
        if key not in shortcuts:
            compute = _by_numpy(name, left.dtype, right_kind[0], result.handle.data.dtype)
            agrees = compute and np.array_equal(compute(left.handle.data, operand), result.handle.data, equal_nan=True)
            shortcuts[key] = (compute, result) if agrees else None
        return result

    return operate


def _kind(operand):
    return operand.dtype.name, operand.handle.data.shape, operand.type is operand.dtype


def _by_numpy(name, left, right_name, result_dtype):
    """None where Triton has rules of its own, as for 16-bit and unsigned types."""
    names = {left.name, right_name}
    if left.is_ptr() and name == "add" and right_name in _INTEGERS:
        size = max(1, left.element_ty.primitive_bitwidth // 8)
        return lambda pointers, offsets: pointers + np.multiply(offsets, size, dtype=np.int64).astype(np.uint64)
    if name in _ARITHMETIC and names <= _INTEGERS | {"fp32"}:
        return lambda first, second: _ARITHMETIC[name](first, second, dtype=result_dtype, casting="unsafe")
    if name in _LOGIC and names == {"int1"}:
        return _LOGIC[name]
    if name in _COMPARISONS and (names <= _INTEGERS or names == {"fp32"}):
        return _COMPARISONS[name]
    return None
