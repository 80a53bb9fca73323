import ast
import functools
import inspect


def wraps(owner, name):
    """Replaces a method with a function that takes the old one first."""

    def install(function):
        old = getattr(owner, name)
        setattr(owner, name, functools.wraps(old)(lambda *args, **kwargs: function(old, *args, **kwargs)))

    return install


def as_defined(module, name):
    """The function that a module of vLLM's defines for a GPU, and on a CPU ends by replacing."""
    (definition,) = [each for each in ast.parse(inspect.getsource(module)).body if getattr(each, "name", "") == name]
    found = {}
    exec(compile(ast.Module([definition], []), module.__file__, "exec"), vars(module), found)
    return found[name]
