"""Triton's interpreter patches its whole language at every call of a helper, which is half of its time."""

from importlib.util import find_spec


def patch_once_for_each_launch():
    if not find_spec("triton"):
        return
    from triton.runtime import interpreter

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
