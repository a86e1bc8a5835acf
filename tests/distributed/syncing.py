"""Gradient accumulation under FSDP."""

import contextlib


@contextlib.contextmanager
def fsdp_unsynced(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)
