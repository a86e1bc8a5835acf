"""Changes to Triton's interpreter, for the tests that run without a GPU."""

import dataclasses
import functools
from types import SimpleNamespace


def adjust():
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    skip_idle_work(interpreter)
    keep_comparisons_boolean(interpreter)
    unwrap_constants(TritonSemantic, interpreter.tl)
    check_remembered_launches()


def skip_idle_work(interpreter):
    """These three would be most of its time."""
    patch, numpy_dtype, patched = interpreter._patch_lang, interpreter._get_np_dtype, set()
    numpy_dtypes = {}

    def patch_for_good(function):
        """It patches its language anew for each launch, and for each call of a device function."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    def remembered(dtype):
        if dtype.scalar.name not in numpy_dtypes:
            numpy_dtypes[dtype.scalar.name] = numpy_dtype(dtype)
        return numpy_dtypes[dtype.scalar.name]

    interpreter._patch_lang, interpreter._get_np_dtype = patch_for_good, remembered
    # It repeats integer arithmetic in 64 bits, for an assertion that only a debug build makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def keep_comparisons_boolean(interpreter):
    """It broadcasts a scalar comparison as numbers, which Triton 3.9 then refuses as a mask."""
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_booleans(self, kind, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, interpreter.tl.int1)
        return splat(self, kind, scalar)

    interpreter.InterpreterBuilder.create_splat = splat_booleans


def unwrap_constants(semantic, tl):
    """It makes a constant of a constant times a tensor, which Triton 3.9 then cannot store."""
    to_tensor = semantic.to_tensor

    def unwrapped(self, value, *args, **kwargs):
        value = value.value if isinstance(value, tl.constexpr) else value
        return to_tensor(self, value, *args, **kwargs)

    semantic.to_tensor = unwrapped


def check_remembered_launches():
    """A card reuses one variant of each kernel for all sequences with the same `launches_for`.

    The interpreter has no variants, so this compares what Triton would have compiled them for.
    """
    from tokenloss.backends.triton import launch, project

    known = {}

    def launches_for(*arguments):
        variants = known.setdefault(tuple(launch._describe(arguments)), {})

        def run(kernel, grid, *arguments, **constants):
            pairs = zip(kernel.arg_names, launch._describe(arguments), strict=False)
            variant = constants | {x: y for x, y in pairs if x not in ("redo", "tokens")}
            assert variants.setdefault(kernel, variant) == variant
            kernel[grid](*arguments, **constants)

        return lambda kernel, grid: functools.partial(run, kernel, grid)

    project.launches_for = launches_for
