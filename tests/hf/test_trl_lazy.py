"""TRL before 1.0 reads `outputs.logits`, so lazy logits fuse it. `make versions` runs this."""

import pytest

from hf.models import movement_error
from tokenloss import hf

trl = pytest.importorskip("trl")
pytest.importorskip("datasets")

from hf.trl_trainers import dpo, grpo, sft, train  # noqa: E402


@pytest.mark.skipif(not trl.__version__.startswith("0."), reason="this TRL never calls the head")
@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_trainers_make_the_same_updates(make, tmp_path):
    stock, stock_log, _ = train(make, tmp_path)
    ours, log, trainer = train(make, tmp_path, lambda x: hf.enable(x, strict=True))
    assert hf.status(trainer.model).fused >= 4
    assert set(hf.status(trainer.model).reasons) <= {"generate()"}
    assert movement_error(ours, stock) < 1e-4
    assert log == pytest.approx(stock_log, rel=1e-3, abs=1e-5)
