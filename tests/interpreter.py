"""Speeds up Triton's interpreter, which spends most of its time on bookkeeping that gives the same answer each time."""

import dataclasses
import operator
from importlib.util import find_spec


def _patch_once_for_each_launch(interpreter):
    """It would patch its whole language again at every call of a helper."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        package = function.__module__.partition(".")[0]  # Triton's own helpers reach the language by another name
        if package not in scopes:
            scopes[package] = patch(function)
        return scopes[package]

    def launch_afresh(*arguments, **keywords):
        scopes.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remember_types(interpreter, language):
    """It would work out shapes and NumPy dtypes again for every intermediate value."""
    make_tensor, make_block, find_dtype = (
        language.tensor.__init__,
        language.block_type.__init__,
        interpreter._get_np_dtype,
    )
    tensors, blocks, dtypes = {}, {}, {}

    def init_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def init_block(self, element_ty, shape):
        if (key := (element_ty.name, *map(operator.index, shape))) not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    language.tensor.__init__, language.block_type.__init__ = init_tensor, init_block
    interpreter._get_np_dtype = numpy_dtype


def speed_up_the_interpreter():
    if not find_spec("triton"):
        return
    from triton import language
    from triton.runtime import interpreter

    _patch_once_for_each_launch(interpreter)
    _remember_types(interpreter, language)
    # It repeats each 32-bit operation in 64 bits, for an assertion that it only makes in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
