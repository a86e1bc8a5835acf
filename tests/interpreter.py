"""Changes to Triton's interpreter, for the tests that run without a GPU."""


def adjust():
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    patch_once_for_each_launch(interpreter)
    keep_comparisons_boolean(interpreter)
    unwrap_constants(TritonSemantic, interpreter.tl)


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
