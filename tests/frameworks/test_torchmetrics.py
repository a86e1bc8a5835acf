import pytest
import torch
from torchmetrics.classification import MulticlassAccuracy, MulticlassCalibrationError
from torchmetrics.text import Perplexity

import tokenloss
from frameworks import tiny
from frameworks.comparison import CLASSES, LOGITS_BYTES, measure

METRICS = {
    "top-1": lambda **options: MulticlassAccuracy(CLASSES, average="micro", **options),
    "top-5": lambda **options: MulticlassAccuracy(CLASSES, top_k=5, **options),
    "calibration": lambda **options: MulticlassCalibrationError(CLASSES, **options),
    "perplexity": Perplexity,
}
LAYOUTS = {
    "flat": lambda logits, target: (logits.flatten(0, 1), target.flatten()),
    "classes second": lambda logits, target: (logits.transpose(1, 2), target),
}


@pytest.mark.parametrize("ignore_index", [None, -100])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", METRICS)
def test_a_metric(name, layout, ignore_index):
    model, (ids, labels) = tiny.model(), tiny.batch()
    with torch.no_grad():  # Each target is among the ten likeliest, so no metric is 0 or 1.
        target = model(ids).logits.topk(10).indices.gather(-1, ids[..., None] % 10)[..., 0]
    target = target if ignore_index is None else target.where(labels != -100, ignore_index)

    def step():
        metric, arguments = METRICS[name](ignore_index=ignore_index), (model(ids).logits, target)
        metric.update(*arguments if name == "perplexity" else LAYOUTS[layout](*arguments))
        return [metric.compute()]

    stock = measure(model, step)
    tokenloss.hf.enable(model, strict=True)
    fused = measure(model, step)
    torch.testing.assert_close(fused.values, stock.values)
    assert stock.values[0] not in (0, 1)
    # For a top 5, torchmetrics makes the targets one-hot in int64, whatever the logits are.
    assert fused.peak < (3 if "top-5" in name else 1) * LOGITS_BYTES <= stock.peak
