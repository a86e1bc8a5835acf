"""Which launches may skip Triton's search, with a stand-in for the kernel."""

import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton", minversion="3.6")

from tokenloss.backends.triton import launch

DATA = torch.zeros(64)


@pytest.fixture
def kernel(monkeypatch):
    driver = SimpleNamespace(active=SimpleNamespace(get_current_device=lambda: 0))
    driver.active.get_current_stream = lambda device: "stream"
    monkeypatch.setattr(launch.triton.runtime, "driver", driver)
    kernel = mock.MagicMock(arg_names=["data", "tokens", "FIRST", "SECOND"])
    kernel.params = [SimpleNamespace(num=1, do_not_specialize=True)]
    return kernel


def test_a_like_call_goes_straight_to_the_variant(kernel):
    launcher, search = launch._Launcher(kernel), kernel[...]
    launcher[(3,)]((DATA, 1), 5, SECOND=2, FIRST=1, num_warps=4)
    other = torch.ones(8), 1
    launcher[(7,)](other, 16, SECOND=2, FIRST=1, num_warps=4)
    assert search.call_count == 1
    variant = search.return_value
    head = 7, 1, 1, "stream", variant.function, variant.packed_metadata, None, None, None
    variant.run.assert_called_once_with(*head, other, 16, 1, 2)


def test_a_variant_keeps_its_compiled_kernel_alive(kernel):
    """If several threads compile it at once, Triton's own cache keeps only the last one's."""

    class Compiled:
        run = function = packed_metadata = None

    made = weakref.WeakSet()

    def compile_anew(*arguments, **constants):
        made.add(compiled := Compiled())
        return compiled

    kernel[...].side_effect = compile_anew
    launcher = launch._Launcher(kernel)
    launcher[(3,)](DATA, 5, FIRST=1, SECOND=2)
    assert len(made) == 1


def test_a_sequence_searches_once_for_each_description(kernel, monkeypatch):
    monkeypatch.setattr(launch, "ON_NVIDIA", True)
    launcher, search = launch._Launcher(kernel), kernel[...]
    with mock.patch.object(launcher, "_launch", wraps=launcher._launch) as searches:
        for data, tokens in (DATA, 5), (DATA[1:], 5), (DATA[4:], 16):
            launch.launches_for(data)(launcher, (7,))(data, tokens, SECOND=2, FIRST=1)
    assert searches.call_count == search.call_count == 2
    assert search.return_value.run.call_args.args[:3] == (7, 1, 1)
    assert search.return_value.run.call_args.args[-4:] == (data, 16, 1, 2)


def test_a_new_float_needs_no_search(kernel):
    """Triton compiles no variant for a float's value, and a normalizer changes at every step."""
    launcher, search = launch._Launcher(kernel), kernel[...]
    for number in 0.5, 7.0:
        launcher[(3,)]((DATA, number), 5, SECOND=2, FIRST=1)
    assert search.call_count == 1
    assert search.return_value.run.call_args.args[-4:] == ((DATA, 7.0), 5, 1, 2)


@pytest.mark.parametrize(
    ("data", "tokens", "first"),
    [
        ((DATA[1:], 1), 5, 1),
        ((DATA.half(), 1), 5, 1),
        ((None, 1), 5, 1),
        ((DATA, 1.0), 5, 1),
        ((DATA, 16), 5, 1),
        ((DATA, 1), 2**31, 1),
        ((DATA, 1), 5, 0),
    ],
    ids=["alignment", "dtype", "none", "float", "int", "wide count", "constant"],
)
def test_any_other_call_is_left_to_triton(kernel, data, tokens, first):
    launcher = launch._Launcher(kernel)
    launcher[(3,)]((DATA, 1), 5, FIRST=1, SECOND=2)
    launcher[(3,)](data, tokens, FIRST=first, SECOND=2)
    assert kernel[...].call_count == 2
