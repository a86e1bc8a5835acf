"""What `backend="auto"` does on a GPU for which Triton cannot build."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch

import reference
import tokenloss
from tokenloss import backends
from tokenloss.engine import plan

pytest.importorskip("triton", minversion="3.6")
from tokenloss.backends import triton as kernels

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def forgetting():
    def forget():
        backends.choose_backend.cache_clear()
        backends._triton_works.cache_clear()
        plan._plans.clear()

    forget()
    yield
    forget()


@pytest.fixture
def trial(monkeypatch):
    """The launch of the trial kernel, on a made-up GPU in a machine that has a compiler."""
    monkeypatch.setattr(kernels.shutil, "which", lambda name: name)
    monkeypatch.setattr(kernels, "obstacle", lambda device: None)
    monkeypatch.setattr(kernels, "describe_card", lambda device: kernels.Card(132, 0, 0))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(kernels, "_trial", kernel := mock.MagicMock())
    return kernel[...]


def assert_falls_back(reason):
    dtypes = torch.bfloat16, torch.float32, torch.bfloat16
    with pytest.warns(UserWarning, match=f"PyTorch backend on cuda:0.*{reason}") as caught:
        names = {backends.choose_backend("auto", GPU, (dtype,)).name for dtype in dtypes}
    assert (names, len(caught)) == ({"torch"}, 1)


def test_no_c_compiler(trial, monkeypatch):
    monkeypatch.setattr(kernels.shutil, "which", lambda name: None)
    assert_falls_back("C compiler")
    assert backends.choose_backend("triton", GPU, (torch.bfloat16,)).name == "triton"


def test_a_card_that_triton_does_not_know(trial):
    trial.side_effect = RuntimeError("Value 'sm_990' is not defined for option 'gpu-name'")
    assert_falls_back("sm_990")


def test_a_lack_of_memory_is_not_remembered(trial):
    trial.side_effect = [RuntimeError("Triton Error [CUDA]: out of memory"), None]
    with pytest.raises(RuntimeError, match="out of memory"):
        backends.choose_backend("auto", GPU, (torch.bfloat16,))
    assert backends.choose_backend("auto", GPU, (torch.bfloat16,)).name == "triton"


def test_float64_needs_no_warning(trial):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert backends.choose_backend("auto", GPU, (torch.float64,)).name == "torch"


@pytest.mark.gpu
def test_a_real_card_passes_the_trial():
    assert backends.choose_backend("auto", GPU, (torch.bfloat16,)).name == "triton"


@pytest.mark.gpu
def test_a_loss_on_a_real_card_with_no_c_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    problem = reference.make(reference.HERE, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="C compiler"):
        reference.check(tokenloss.cross_entropy, reference.cross_entropy, problem, problem.target)
