import functools


def wraps(owner, name):
    """Replaces a method with a function that takes the old one first."""

    def install(function):
        old = getattr(owner, name)
        setattr(owner, name, functools.wraps(old)(lambda *args, **kwargs: function(old, *args, **kwargs)))

    return install
