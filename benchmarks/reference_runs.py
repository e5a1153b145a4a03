"""The measurements of benchmarks.reference. Runs in the reference's environment."""

import resource
import sys
import time

import numpy as np
import torch
import transformers

from rolltape.replayer.backends.reference import ModelSettings
from rolltape.replayer.backends.reference.forward import score
from rolltape.replayer.backends.reference.model import load_model

TEMPERATURE = 0.8
BATCH = 8
RUNS = 3  # in turns; the best of each counts


def workloads():
    """Lists of (token ids, prompt length)."""
    random = np.random.default_rng(0)

    def tokens(count):
        return random.integers(100, 40_000, count)

    def mixed_lengths(count):
        return np.clip(random.lognormal(4.5, 0.7, count), 16, 384).astype(int)

    prompt = tokens(512)
    yield "group of 8, 512-token prompt", [(np.append(prompt, tokens(n)), 512) for n in mixed_lengths(8)]
    turns, history = [], tokens(192)
    for length in mixed_lengths(4):
        turns.append((np.append(history, tokens(length)), len(history)))
        history = np.append(turns[-1][0], tokens(32))
    yield "conversation of 4 turns", turns
    yield "no sharing, mixed lengths", [(tokens(128 + n), 128) for n in mixed_lengths(8)]
    yield "no sharing, equal lengths", [(tokens(256), 128) for _ in range(8)]
    yield "no sharing, one of 3,072 tokens", [(tokens(3072), 1024)]


@torch.inference_mode()
def padded(model, spans):
    """As TRL's GRPO trainer does it: prompts padded on the left, completions on the right, logits only for those."""
    scored = []
    for start in range(0, len(spans), BATCH):
        batch = spans[start : start + BATCH]
        before, after = max(first for _, first in batch), max(len(ids) - first for ids, first in batch)
        rows = [np.pad(ids, (before - first, after - len(ids) + first), constant_values=-1) for ids, first in batch]
        ids = torch.tensor(np.stack(rows), device=model.device)
        mask, ids = ids >= 0, ids.clamp(min=0)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        output = model(ids, attention_mask=mask, position_ids=positions, logits_to_keep=after + 1, use_cache=False)
        for logits, chosen, kept in zip(output.logits[:, :-1], ids[:, before:], mask[:, before:], strict=True):
            logits = logits.float() / TEMPERATURE
            scored.append((logits.gather(-1, chosen[:, None])[:, 0] - logits.logsumexp(-1))[kept].cpu().numpy())
    return scored


def shared(model, spans):
    return [fields["logprobs"] for fields in score(model, spans, [TEMPERATURE] * len(spans), 0, lambda tokens: None)]


def timed(function, *arguments):
    began = time.perf_counter()
    result = np.concatenate(function(*arguments))
    return time.perf_counter() - began, result


def speed(name):
    model = load_model(ModelSettings(name))
    for function in (padded, shared):
        function(model, [(np.arange(64), 32)])
    print(f"{name}, {model.dtype}, {model.device}, {torch.get_num_threads()} threads; generated tokens a second\n")
    print("| Workload | Padded batch | rolltape | Ratio | Largest difference |\n|---|--:|--:|--:|--:|")
    for title, spans in workloads():
        runs = [timed(function, model, spans) for _ in range(RUNS) for function in (padded, shared)]
        (their_time, theirs), (our_time, ours) = (min(runs[side::2], key=lambda run: run[0]) for side in (0, 1))
        rates = f"{len(ours) / their_time:.0f} | {len(ours) / our_time:.0f} | {their_time / our_time:.2f}"
        print(f"| {title} | {rates} | {np.abs(ours - theirs).max():.0e} |", flush=True)


def memory():
    """A thin model, so that the logits are all that could be large."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(vocab_size=151_936, num_hidden_layers=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    print("| Tokens | Peak memory of the process | All the logits would take |\n|--:|--:|--:|")
    for tokens in (1024, 32_768):
        shared(model, [(np.random.default_rng(0).integers(0, config.vocab_size, tokens), 1)])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"| {tokens:,} | {peak:.2f} GiB | {tokens * config.vocab_size * 4 / 2**30:.1f} GiB |", flush=True)


if __name__ == "__main__":
    speed(sys.argv[1]) if sys.argv[1:] else memory()
