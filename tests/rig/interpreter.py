"""Runs vLLM's Triton kernels in Triton's interpreter."""

import functools
import gc

from triton import language
from triton.runtime import interpreter

from rig import operators

_builder = interpreter.InterpreterBuilder
_load, _store, _patch_language = _builder.create_masked_load, _builder.create_masked_store, interpreter._patch_lang
_patched_for = set()
gc.set_threshold(100_000)  # Each operation of a kernel makes several short-lived objects.


def _as_bool(mask):
    """The interpreter rejects some kernels' integer masks."""
    return interpreter.TensorHandle(mask.data.astype(bool), language.int1)


def _numpy_dtype(look_up, known, triton_type):
    """The interpreter builds its whole table for each look-up."""
    name = triton_type.scalar.name
    if name not in known:
        known[name] = look_up(triton_type)
    return known[name]


def _patch_language_once(function):
    """It would patch the whole language anew for each call of each kernel, which is most of a step's time."""
    if function.__module__ not in _patched_for:
        _patch_language(function)
        if not _patched_for:
            operators.speed_up()
        _patched_for.add(function.__module__)
    return interpreter._LangPatchScope()


_builder.create_masked_load = lambda self, at, mask, *rest: _load(self, at, _as_bool(mask), *rest)
_builder.create_masked_store = lambda self, at, new, mask, *rest: _store(self, at, new, _as_bool(mask), *rest)
interpreter._patch_lang = _patch_language_once
interpreter._get_np_dtype = functools.partial(_numpy_dtype, interpreter._get_np_dtype, {})
# Its result is used only when debugging, and takes a third of the time.
interpreter.interpreter_semantic.binary_op_sanitize_overflow_impl = lambda *args: None
