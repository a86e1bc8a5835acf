import pytest
from swift.trainers import per_token_loss_func

import tokenloss
from frameworks import tiny
from frameworks.commands import STEPS, train
from frameworks.comparison import ROWS, assert_fused, backward, measure
from frameworks.manual import block


@pytest.mark.parametrize("dft", [False, True])
def test_its_own_loss(dft):
    model, (ids, labels) = tiny.model(), tiny.batch()

    def step():
        losses = per_token_loss_func(model(ids), labels, enable_dft_loss=dft)
        return backward(losses.mean(), losses)

    stock = measure(model, step)
    tokenloss.hf.enable(model)
    assert_fused(measure(model, step), stock)


def example(prompt, answer, other, _):
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "rejected_response": other}


COMMANDS = {
    "sft": "sft --tuner_type lora --split_dataset_ratio 0.25 --eval_steps 2",
    "dpo": "rlhf --rlhf_type dpo --tuner_type full",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_its_command_line(name, tmp_path):
    tiny.save(tmp_path / "model")
    tiny.write_examples(tmp_path / "data.jsonl", example)
    (tmp_path / "fused.py").write_text(block("ms-swift", "python"))
    command = f"""swift {COMMANDS[name]} --model model --model_type llama --template default
        --dataset data.jsonl --per_device_train_batch_size {ROWS} --gradient_accumulation_steps 1
        --max_steps {STEPS} --optim sgd --learning_rate 0.01 --torch_dtype float32 --use_cpu true
        --dataloader_num_workers 0 --check_model false --report_to none""".split()
    options = block("ms-swift", "sh").split("...")[1].split()
    assert_fused(train(tmp_path, *command, *options), train(tmp_path, *command))
