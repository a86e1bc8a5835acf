"""Changes to Triton's interpreter, for the tests that run without a GPU."""

import functools


def adjust():
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    patch_once_for_each_launch(interpreter)
    keep_comparisons_boolean(interpreter)
    unwrap_constants(TritonSemantic, interpreter.tl)
    check_remembered_launches()


def patch_once_for_each_launch(interpreter):
    """It patches its language at each call of a device function, which is a quarter of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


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
