"""Runs the fused matmul with the tiling of a card that is not here."""

import contextlib
import dataclasses
from functools import partial
from unittest import mock

import torch

from benchmarks import problems

# Each card's generation, and the shared memory that it gives one program.
CARDS = {"a100": (8, 163 * 1024), "rtx4090": (8, 99 * 1024)}


@contextlib.contextmanager
def tiled_as(name):
    from tokenloss.backends import triton as backend

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tiling = backend.tiling_for(backend.Card(backend.describe_card(device).cores, *CARDS[name]))
    # A property also overrides the matmul of the backends that exist already.
    project = partial(backend.project.project, tiling=tiling)
    forced = property(lambda _: project, lambda self, own: vars(self).update(project=own))
    with mock.patch.object(backend.TritonBackend, "project", forced, create=True):
        yield


def cross_entropy(shape, card):
    problem = problems.cross_entropy(shape)
    ours = tiled_as(card)(problem.contenders[problems.OURS])
    contenders = {problems.OURS: ours, "compile": problem.contenders["compile"]}
    return dataclasses.replace(problem, contenders=contenders)
