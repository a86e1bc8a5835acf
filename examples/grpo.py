"""Teaches a small language model to reverse digits, by GRPO alone, and plots the reward."""

import argparse
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure
from tqdm import trange

import tokenloss

ALPHABET = "0123456789="
EQUALS = ALPHABET.index("=")
PROMPTS, SAMPLES = 16, 8  # in a step, and for each prompt
UPDATES = 2  # on each step's samples; the clip bounds the second
ENTROPY_BONUS = 0.1  # keeps it exploring, where it could settle on repeating one digit


def make_model():
    config = transformers.LlamaConfig(
        vocab_size=len(ALPHABET),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.1,
        use_cache=False,
    )
    return tokenloss.hf.enable(transformers.LlamaForCausalLM(config))


@torch.no_grad()
def generate(model, prompts):
    """A token for each digit of the prompts, and its logprob."""
    tokens, logprobs = prompts, []
    for _ in range(prompts.shape[1] - 1):
        token, logprob = tokenloss.sample(model(tokens).logits[:, -1:])
        tokens = torch.cat([tokens, token], 1)
        logprobs.append(logprob)
    return tokens[:, prompts.shape[1] :], torch.cat(logprobs, 1)


def reward(prompts, answers):
    """The share of digits in the right place: "123=" asks for "321"."""
    return (answers == prompts[:, :-1].flip(1)).float().mean(1)


def grpo_step(model, optimizer, prompts):
    """Samples a group of answers to each prompt, learns from them, and returns their rewards."""
    prompts = prompts.repeat_interleave(SAMPLES, 0)
    answers, old_logprobs = generate(model, prompts)
    rewards = reward(prompts, answers)
    advantages = tokenloss.group_advantages(rewards.view(-1, SAMPLES)).flatten()
    for _ in range(UPDATES):
        logits = model(torch.cat([prompts, answers[:, :-1]], 1)).logits
        output = tokenloss.policy_loss(
            logits[:, -answers.shape[1] :],
            answers,
            advantages,
            old_logprobs=old_logprobs,
            entropy_coef=ENTROPY_BONUS,
            aggregate="sequence",
        )
        optimizer.zero_grad()
        output.loss.backward()
        optimizer.step()
    return rewards


def make_prompts(count, digits):
    return torch.cat([torch.randint(10, (count, digits)), torch.full((count, 1), EQUALS)], 1)


def plot(rewards, digits, path):
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(rewards.mean(1), label="mean reward")
    axes.plot((rewards == 1).float().mean(1), label="share of answers wholly right")
    axes.set(title=f"GRPO learns to reverse {digits} digits", xlabel="step", ylim=(-0.02, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--digits", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("grpo.png"))
    options = parser.parse_args(arguments)
    if min(options.steps, options.digits) < 1:
        parser.error("--steps and --digits must be at least 1")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")

    torch.manual_seed(options.seed)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    steps = trange(options.steps, leave=False, disable=None)
    rewards = torch.stack(
        [grpo_step(model, optimizer, make_prompts(PROMPTS, options.digits)) for _ in steps]
    )

    prompts = make_prompts(4, options.digits)
    for prompt, answer in zip(prompts, generate(model, prompts)[0], strict=True):
        print("".join(ALPHABET[token] for token in [*prompt, *answer]))
    plot(rewards, options.digits, options.plot)
    print(f"Mean reward: {rewards[0].mean():.2f} at first, {rewards[-1].mean():.2f} at the end.")
    print(f"The plot is in {options.plot}.")
    return rewards


if __name__ == "__main__":
    main()
