"""Each page's `python` blocks run, in order."""

import ast
import contextlib
import re

import pytest

from pages import ROOT, examples, run, tiny_models
from ranks import launch
from tokenloss import hf

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
README, CONTRIBUTING = ROOT / "README.md", ROOT / "CONTRIBUTING.md"
MANY_GPUS = ROOT / "docs" / "many-gpus.md"
FRAMEWORKS = ROOT / "docs" / "frameworks.md"
RUN_ELSEWHERE = README, CONTRIBUTING, MANY_GPUS, FRAMEWORKS


def restore_trl_afterwards(monkeypatch):
    for module, name in (
        ("trl.trainer.utils", "_ChunkedLogProbFunction"),
        ("trl.trainer.distillation_trainer", "ChunkedDivergenceFunction"),
    ):
        module = pytest.importorskip(module)
        monkeypatch.setattr(module, name, getattr(module, name))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if any("enable_trl" in block for block in examples(page)):
        restore_trl_afterwards(monkeypatch)
    with contextlib.nullcontext() if request.config.getoption("download") else tiny_models():
        assert "tokenloss" in run(page)


def test_the_readme_fuses_a_model():
    from hf.models import batch, build

    model = build()
    run(README, model=model, input_ids=batch()["input_ids"])
    assert (hf.status(model).fused, hf.status(model).unfused) == (1, 0)
    assert model.lm_head.weight.grad.any()


def test_the_test_in_contributing_passes(place, schedule):
    run(CONTRIBUTING)["test_focal_loss"](place, schedule)


def test_many_gpus_runs_on_two_ranks():
    launch(run, 2, str(MANY_GPUS))


def test_the_frameworks_page_is_valid_python():
    """Running its blocks needs the frameworks, so `make frameworks` does that."""
    assert [ast.parse(block) for block in examples(FRAMEWORKS)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_block_escapes(page):
    fences = re.findall(r"^ *```.*", page.read_text("utf-8"), re.M)
    assert set(fences[::2]) <= {"```python", "```sh", "```yaml"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert not [link for link in links if not (page.parent / link).exists()]


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "reference.md").read_text("utf-8"), re.M)
    public = re.findall(
        r"^[\w.]+", (ROOT / "tests" / "project" / "interface.txt").read_text("utf-8"), re.M
    )
    assert sorted(listed) == sorted(public)
