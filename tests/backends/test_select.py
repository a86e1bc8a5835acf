"""Counting the live tokens, putting them first, and dividing their weights."""

import pytest
import torch

from reference import assert_identical
from tokenloss.backends import choose_backend
from tokenloss.backends.protocol import Selection, TokenInputs


def inputs(place, tokens, share):
    generator = torch.Generator().manual_seed(tokens)
    noise = torch.rand(4, tokens, generator=generator).to(place.device)
    target, ids = (noise[1] * 1000).long(), (noise[:3].T * 1000).long().contiguous()
    return TokenInputs(noise[0] < share, target, noise[2], ids, noise[3], noise[0]), (
        noise[1],
        noise[2],
    )


def backend_of(place):
    return choose_backend(place.backend, torch.device(place.device), (torch.float32,))


def select(place, given, weights, divisor, reorders, ignore_index=None):
    tokens = len(given.live)
    out = Selection(
        given.live.new_empty((), dtype=torch.int32),
        torch.empty_like(given.target) if reorders else None,
        TokenInputs(*map(torch.empty_like, given)),
        tuple(torch.empty_like(given.uniform) for _ in weights),
    )
    backend_of(place).select(given, ignore_index, weights, divisor, tokens, out)
    return out


@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("tokens", [1, 77, 2048, 5001])
def test_the_live_tokens_come_first_in_order(place, tokens, share):
    given, weights = inputs(place, tokens, share)
    found = select(place, given, weights, None, True)
    count = given.live.sum().item()
    order = torch.cat([given.live.nonzero(), (~given.live).nonzero()])[:, 0]
    assert found.live_count.item() == count
    assert_identical(found.order, order)
    assert_identical(found.token_inputs, TokenInputs(*(column[order] for column in given)))
    divisor = torch.tensor(count, device=place.device)
    expected = tuple((weight / divisor).where(given.live, 0)[order] for weight in weights)
    assert_identical(found.weights, expected)


def test_a_program_may_serve_several_steps(place, monkeypatch):
    if place.backend == "triton":
        monkeypatch.setattr("tokenloss.backends.triton.select._MOST_PROGRAMS", 2)
    given, _ = inputs(place, 5 * 2048 + 3, 0.5)
    order = torch.cat([given.live.nonzero(), (~given.live).nonzero()])[:, 0]
    assert_identical(select(place, given, (), None, True).order, order)


@pytest.mark.parametrize("kind", [float, int, torch.tensor], ids=["float", "int", "tensor"])
def test_weights_are_divided_in_place_order(place, kind):
    given, weights = inputs(place, 77, 0.5)
    divisor = kind(4).to(place.device) if kind is torch.tensor else kind(4)
    found = select(place, given, weights, divisor, False)
    assert found.order is None
    assert_identical(found.weights, tuple((x / 4).where(given.live, 0) for x in weights))


def test_a_weight_may_be_one_number_and_a_target_may_be_ignored(place):
    given, _ = inputs(place, 77, 0.5)
    ignored = given.target[given.live][0].item()
    found = select(place, given, (3.0, given.uniform[0]), 2, False, ignored)
    live = given.live & (given.target != ignored)
    assert_identical(found.token_inputs, given._replace(live=live))
    assert_identical(found.weights, (live * 1.5, live * given.uniform[0] / 2))


@pytest.mark.parametrize("share", [0, 0.2, 0.8, 1])
def test_swapping_brings_the_chosen_rows_to_the_front_and_back(place, share):
    given, _ = inputs(place, 23, share)
    count, order, _, _ = select(place, given, (), 1, True)
    before = torch.arange(23 * 4100.0, device=place.device).view(23, 4100)
    matrix = before.clone()
    backend_of(place).swap_rows(matrix[:, :4099], order, count)
    assert_identical(matrix[:count, :4099].sort(0).values, before[given.live, :4099])
    assert_identical(matrix[:, 4099], before[:, 4099])
    backend_of(place).swap_rows(matrix[:, :4099], order, count)
    assert_identical(matrix, before)
