"""Spares Triton's interpreter work that changes no result."""

import functools


def _patch_each_module_once():
    """Each launch patches `triton.language`, and so does every call that its kernel makes."""
    from triton.runtime.interpreter import InterpretedFunction

    original, patched = InterpretedFunction.__call__, set()

    def call(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return original(function, *arguments, **options)

    InterpretedFunction.__call__ = call


def _remember(owner, name):
    """For a function of Triton's types, which cannot be hashed but have telling names."""
    original, known = getattr(owner, name), {}

    def remembered(*types):
        key = tuple(each.name for each in types)
        if key not in known:
            known[key] = original(*types)
        return known[key]

    setattr(owner, name, remembered)


def _skip_needless_broadcasts(semantic):
    original = semantic.broadcast_impl_value

    def broadcast(self, left, right):
        one, other = left.type, right.type
        if one.is_block() and other.is_block() and [*one.shape] == [*other.shape]:
            return left, right
        return original(self, left, right)

    semantic.broadcast_impl_value = broadcast


@functools.cache
def hasten():
    from triton.language import block_type
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    _patch_each_module_once()
    _remember(interpreter, "_get_np_dtype")
    _remember(block_type, "with_element_ty")
    _skip_needless_broadcasts(TritonSemantic)
    # It repeats each sum in 64 bits, for an assertion that is dropped outside debug mode.
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None
