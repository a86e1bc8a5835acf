"""Each page's `python` blocks run, in order."""

import re
from pathlib import Path

import pytest
import torch

from ranks import launch

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
README, CONTRIBUTING = ROOT / "README.md", ROOT / "CONTRIBUTING.md"
MANY_GPUS = ROOT / "docs" / "many-gpus.md"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def run(page, **names):
    for block in examples(Path(page)):
        exec(block, names)
    return names


def restore_trl_afterwards(monkeypatch):
    for module, name in (
        ("trl.trainer.utils", "_ChunkedLogProbFunction"),
        ("trl.trainer.distillation_trainer", "ChunkedDivergenceFunction"),
    ):
        module = pytest.importorskip(module)
        monkeypatch.setattr(module, name, getattr(module, name))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page not in (README, CONTRIBUTING, MANY_GPUS)],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in examples(page):
        if "enable_trl" in block:
            restore_trl_afterwards(monkeypatch)
        if "torch.compile(" not in block or torch.__version__ >= "2.11":
            exec(block, names)
    assert "tokenloss" in names


def test_the_readme_fuses_a_model():
    from hf.models import batch, build

    assert run(README, model=build())["model"](**batch()).logits is None


def test_the_test_in_contributing_passes(place, schedule):
    run(CONTRIBUTING)["test_focal_loss"](place, schedule)


def test_many_gpus_runs_on_two_ranks():
    launch(run, 2, str(MANY_GPUS))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_block_escapes(page):
    fences = re.findall(r"^ *```.*", page.read_text("utf-8"), re.M)
    assert set(fences[::2]) <= {"```python", "```sh"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert not [link for link in links if not (page.parent / link).exists()]


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "reference.md").read_text("utf-8"), re.M)
    public = re.findall(r"^[\w.]+", (ROOT / "tests" / "interface.txt").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(public)
