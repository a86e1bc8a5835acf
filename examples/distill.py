"""Distils a language model into a small draft, live and from a cached TopK, and plots both."""

import argparse
import copy
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers
from matplotlib.figure import Figure
from tqdm import tqdm

import tokenloss

DRAFT_WIDTH, LEARNING_RATE = 128, 2e-3
EPOCHS, HELD_OUT_SEQUENCES, EVALUATIONS = 2, 8, 8


class Score(NamedTuple):
    step: int
    kl: float
    acceptance: float


def logits_of(model, tokens):
    """The model's logits, not yet computed."""
    return model(tokens, use_cache=False).logits


def make_draft(teacher):
    """Two narrow layers. The embeddings start as the principal components of the teacher's head."""
    head = teacher.get_output_embeddings().weight
    width = min(DRAFT_WIDTH, head.shape[1])
    config = transformers.LlamaConfig(
        vocab_size=len(head),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    draft = transformers.LlamaForCausalLM(config).to(head.device)
    components, _, _ = torch.pca_lowrank(head, width)
    with torch.no_grad():
        draft.get_input_embeddings().weight.copy_(0.05 * components / components.std())
    return tokenloss.hf.enable(draft)


@torch.no_grad()
def score(step, draft, tokens, teacher_logits):
    logits = logits_of(draft, tokens)
    kl = tokenloss.kl_divergence(logits, teacher_logits)
    return Score(step, kl.item(), 1 - tokenloss.total_variation(logits, teacher_logits).item())


def train(name, draft, batches, teacher_of, held_out):
    """Trains a copy of `draft` on the forward KL. `teacher_of` takes the index of a batch."""
    draft, steps = copy.deepcopy(draft), EPOCHS * len(batches)
    optimizer = torch.optim.AdamW(draft.parameters(), LEARNING_RATE, fused=True)
    scores = [score(0, draft, *held_out)]
    for step in (progress := tqdm(range(1, steps + 1), desc=name, unit="step")):
        index = (step - 1) % len(batches)
        tokenloss.kl_divergence(logits_of(draft, batches[index]), teacher_of(index)).backward()
        torch.nn.utils.clip_grad_norm_(draft.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % max(steps // EVALUATIONS, 1) == 0 or step == steps:
            scores.append(score(step, draft, *held_out))
            progress.set_postfix(kl=scores[-1].kl, acceptance=scores[-1].acceptance, refresh=False)
    return scores


def write_cache(teacher, batches, k, path):
    """Runs the teacher once. A cache needs neither the teacher nor its head afterwards."""
    batches = tqdm(batches, desc="caching", unit="batch")
    torch.save([tokenloss.top_k(logits_of(teacher, batch), k).to("cpu") for batch in batches], path)


def plot(runs, title, path):
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, scores in runs.items():
        steps, kls, acceptances = zip(*scores, strict=True)
        left.plot(steps, kls, marker=".", label=name)
        right.plot(steps, acceptances, marker=".", label=name)
    left.set(xlabel="step", ylabel="KL(teacher || draft), nats", ylim=0)
    right.set(xlabel="step", ylabel="acceptance rate", ylim=0)
    left.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def load(name):
    """A frozen teacher, and Python's reference manual in its tokens."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        teacher = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        sys.exit(
            f"--teacher: cannot load {name!r}: {reason}\nGive a causal model's name or folder."
        )
    text = " ".join(" ".join(topics.values()).split())  # indentation would be too easy to predict
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    return tokenloss.hf.enable(teacher.eval().requires_grad_(False)), tokens


def split(tokens, arguments):
    """Batches to train on, [batches, batch, length], and one that is held out."""
    count = len(tokens) // arguments.length
    sequences = tokens[: count * arguments.length].view(count, arguments.length)
    needed = HELD_OUT_SEQUENCES + arguments.batches * arguments.batch
    if count < needed:
        sys.exit(
            f"The text makes {count} sequences, but {needed} are needed. "
            "Give a smaller --batches, --batch or --length."
        )
    chosen = sequences[torch.randperm(count)[:needed]]
    batches = chosen[HELD_OUT_SEQUENCES:].view(arguments.batches, arguments.batch, -1)
    return batches, chosen[:HELD_OUT_SEQUENCES]


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--teacher", default="distilbert/distilgpt2", help="a model's name or folder")
    add("--batches", type=int, default=48, help=f"batches of text, each seen {EPOCHS} times")
    add("--batch", type=int, default=4, help="sequences in a batch")
    add("--length", type=int, default=64, help="tokens in a sequence")
    add("--k", type=int, default=64, help="classes cached for each token")
    add("--out", type=Path, default="build/distill", help="folder for the cache and the plot")
    arguments = parser.parse_args(argv)
    for flag in "batches", "batch", "length", "k":
        if (given := getattr(arguments, flag)) < 1:
            parser.error(f"--{flag} must be at least 1, not {given}")
    return arguments


def main(argv=None):
    arguments, start = parse_arguments(argv), time.monotonic()
    arguments.out.mkdir(parents=True, exist_ok=True)
    cache_path, plot_path = arguments.out / "teacher.pt", arguments.out / "distill.png"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    teacher, tokens = load(arguments.teacher)
    torch.manual_seed(0)
    batches, unseen = split(tokens.to(device), arguments)
    draft = make_draft(teacher.to(device))
    held_out = unseen, logits_of(teacher, unseen)  # both runs are scored against the whole teacher

    write_cache(teacher, batches, arguments.k, cache_path)
    cache = torch.load(cache_path)
    teachers = {
        "live": lambda index: logits_of(teacher, batches[index]),
        f"cached top {arguments.k}": lambda index: cache[index],
    }
    runs = {name: train(name, draft, batches, each, held_out) for name, each in teachers.items()}

    sizes = [f"{model.num_parameters() / 1e6:.0f}M" for model in (teacher, draft)]
    plot(runs, f"{arguments.teacher} ({sizes[0]}) into {sizes[1]}, on held-out text", plot_path)
    for name, (first, *_, last) in runs.items():
        print(
            f"{name}: KL {first.kl:.2f} -> {last.kl:.2f}, "
            f"acceptance rate {first.acceptance:.1%} -> {last.acceptance:.1%}"
        )
    print(f"The cache is {cache_path}: {cache_path.stat().st_size / 2**20:.1f} MiB.")
    print(f"The plot is {plot_path}. All this took {time.monotonic() - start:.0f} s.")
    return runs


if __name__ == "__main__":
    main()
