"""The adapters' check of their framework. `make frameworks` tests the adapters themselves."""

import pytest
import torch

from tokenloss.integrations._interface import Framework

TORCH = Framework("torch", ("1.0", "1.1"))
SOFTSIGN = "torch.nn.functional:softsign"


def test_a_matching_interface_is_found():
    assert TORCH.find(SOFTSIGN, ["input"]) is torch.nn.functional.softsign
    assert TORCH.find("torch.nn:Linear.forward", including=["input"]) is torch.nn.Linear.forward


@pytest.mark.parametrize(
    ("path", "options", "difference"),
    [
        ("torch.absent.inner:name", {}, "has no module torch.absent.inner"),
        ("torch.nn:Linear.absent", {}, "has no torch.nn.Linear.absent"),
        (SOFTSIGN, {"parameters": ["logits"]}, "needs the parameters logits"),
        (SOFTSIGN, {"including": ["labels"]}, "needs the parameters labels"),
    ],
)
def test_a_difference_names_the_versions(path, options, difference):
    with pytest.raises(RuntimeError, match=rf"^torch \d.*{difference}\. .*with: 1\.0, 1\.1\.$"):
        TORCH.find(path, **options)


def test_a_missing_framework():
    with pytest.raises(RuntimeError, match="absent-framework is not installed"):
        Framework("absent-framework", ("1.0",)).find("absent_framework.loss:Loss")


def test_a_missing_dependency_is_not_blamed_on_the_version(tmp_path, monkeypatch):
    (tmp_path / "needy_framework.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        TORCH.find("needy_framework:Loss")
