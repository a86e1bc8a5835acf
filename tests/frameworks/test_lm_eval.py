import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

import tokenloss
from frameworks import tiny
from frameworks.comparison import BOUND, LOGITS_BYTES, ROWS, measure
from frameworks.manual import block

TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_choice": "{{[answer, other]}}",
        "doc_to_target": "label",
    },
    "one_word_choices": {  # These share one call of the model.
        "output_type": "multiple_choice",
        "doc_to_choice": ["w5", "w6", "w7"],
        "doc_to_target": "label",
    },
    "likeliest_word": {"output_type": "loglikelihood", "doc_to_target": " {{word}}"},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "answer"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "word",
        "generation_kwargs": {"until": ["</s>"], "max_gen_toks": 3},
    },
}


def write_task(folder, name, model):
    tokenizer = tiny.tokenizer()

    def example(prompt, answer, other, is_good):
        """In two of three, `word` is what the model predicts."""
        best = model(**tokenizer(other, return_tensors="pt")).logits[0, -1].argmax()
        word = tokenizer.decode(best) if is_good else prompt.split()[0]
        return {"text": other, "answer": answer, "other": prompt, "word": word, "label": +is_good}

    files = {"test": tiny.write_examples(folder / "data.jsonl", example)}
    task = {"task": name, "dataset_path": "json", "test_split": "test", "doc_to_text": "text"}
    task |= {"dataset_kwargs": {"data_files": files, "cache_dir": str(folder)}}
    (folder / "task.yaml").write_text(json.dumps(task | TASKS[name]))
    return TaskManager(include_path=str(folder), include_defaults=False)


def flat(tree):
    if isinstance(tree, (list, tuple)):
        return [x for branch in tree for x in flat(branch)]
    return [tree]


@pytest.mark.parametrize("batch_size", [1, ROWS])
@pytest.mark.parametrize("name", TASKS)
def test_a_task(name, batch_size, tmp_path):
    settings = {"name": tiny.save(tmp_path / "model"), "device": "cpu", "batch_size": batch_size}
    exec(block("lm-evaluation-harness", "python"), settings)
    harness, tasks, results = settings["harness"], write_task(tmp_path, name, tiny.model()), []

    def step():
        # Bootstrapping the standard errors is slow, and calls no model.
        found = lm_eval.simple_evaluate(
            harness, tasks=[name], task_manager=tasks, bootstrap_iters=0
        )
        responses = [x["resps"] for x in found["samples"][name]]
        results.append(flat([responses, *found["results"][name].values()]))
        return []

    fused = measure(harness.model, step)
    tokenloss.hf.disable(harness.model)
    stock = measure(harness.model, step)
    for found, expected in zip(*results, strict=True):
        is_number = isinstance(expected, float)
        assert found == (pytest.approx(expected, rel=BOUND) if is_number else expected)
    if name != "generation":  # which needs only the last token's logits
        assert fused.peak < LOGITS_BYTES * batch_size / ROWS <= stock.peak
