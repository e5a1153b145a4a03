"""For the reference's environment: scores small random models both our way and the plain way."""

import tempfile
from unittest.mock import patch

import numpy as np
import peft
import torch
import transformers

from rolltape.replayer.backends.logits import process
from rolltape.replayer.backends.reference import Excerpt, ModelSettings, NoiseJob, forward, noise
from rolltape.replayer.backends.reference.forward import score
from rolltape.replayer.backends.reference.model import CastHead, load_model

SIZE = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZE | {"intermediate_size": 64, "num_key_value_heads": 2, "initializer_range": 0.3}
ARCHITECTURES = {
    "llama": DECODER,
    "gpt2": SIZE,
    "opt": SIZE | {"ffn_dim": 64},
    "bloom": SIZE,
    "gemma2": DECODER | {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 4096},
    "mistral": DECODER | {"sliding_window": 9},
    "qwen3_moe": DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mamba": {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2},
}


def spans():
    random = np.random.default_rng(0)
    prompt, other = random.integers(0, 300, 30), random.integers(0, 300, 1)
    group = [np.concatenate([prompt, random.integers(0, 2, length)]) for length in (1, 7, 25, 25)]
    next_turn = np.concatenate([group[2], random.integers(0, 300, 20)])
    return [(next_turn, 60), *[(ids, 30) for ids in group], (group[1], 30), (np.append(other, [5, 6]), 1)]


def plain(model, ids, first, temperature):
    logits = model(input_ids=torch.tensor(ids[None])).logits[0, first - 1 : -1]
    logprobs = (logits / temperature).log_softmax(-1)
    own = logprobs[range(len(logits)), ids[first:]]
    return {
        "logprobs": own,
        "ranks": (logprobs >= own[:, None]).sum(-1),
        "entropies": torch.distributions.Categorical(logits=logprobs).entropy(),
        "top_logprobs": logprobs.topk(3).values,
    }


def largest_error(model, judge=None):
    temperatures = np.linspace(0.6, 1.2, len(spans())).tolist()
    scored = score(model, spans(), temperatures, 3, lambda tokens: None)
    expected = [
        plain(judge or model, *span, temperature) for span, temperature in zip(spans(), temperatures, strict=True)
    ]
    return max(
        float(np.abs(ours[name] - values.numpy()).max())
        for ours, theirs in zip(scored, expected, strict=True)
        for name, values in theirs.items()
    )


def processing_error():
    """Against transformers' own logits processors, position by position."""
    logits, ids = torch.randn(12, 50) * 3, np.random.default_rng(1).integers(0, 50, 20)
    sampling = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.MinPLogitsWarper(0.01),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    expected = torch.cat([steps(torch.tensor(ids[None, : 8 + n]), logits[n : n + 1]) for n in range(12)])
    return float((process(logits, 3, ids[:5], ids[5:], sampling).softmax(-1) - expected.softmax(-1)).abs().max())


def build(name, **changes):
    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[name] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def head_gaps_on_grid(float32_head):
    model = build("llama", tie_word_embeddings=True).bfloat16()
    if float32_head:
        model.set_output_embeddings(CastHead(model.get_output_embeddings(), torch.float32))
    top = np.concatenate([fields["top_logprobs"] for fields in score(model, spans(), [1] * 7, 2, lambda tokens: None)])
    steps = (top[:, 0] - top[:, 1]) * 128
    return float((np.abs(steps - steps.round()) < 0.01).mean())


def adapter_error():
    """A LoRA adapter given as a checkpoint, against the same adapter merged by peft."""
    with tempfile.TemporaryDirectory() as folder:
        (model := build("llama")).save_pretrained(f"{folder}/base")
        adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, target_modules=["v_proj"]))
        adapted.save_pretrained(f"{folder}/adapter")
        loaded = load_model(ModelSettings(f"{folder}/base", checkpoint=f"{folder}/adapter"))
        return largest_error(loaded.cpu(), adapted.merge_and_unload())


@patch.dict(forward.WINDOW, cpu=16)
@patch.object(forward, "HEAD_VALUES", 5 * 300)
def architecture_errors():
    """With windows and slices of the head so small that they end in the middle of sequences."""
    errors = {name: largest_error(build(name)) for name in ARCHITECTURES}
    return errors | {
        "adapter": adapter_error(),
        "processing": processing_error(),
        "on_grid": [head_gaps_on_grid(False), head_gaps_on_grid(True)],
    }


def noise_errors(name, stored):
    """Mean distances from float32, of what one load gives and of models that were loaded in each dtype."""
    excerpts = [Excerpt(tuple(ids.tolist()), first, 0.8) for ids, first in spans()]
    with tempfile.TemporaryDirectory() as folder, patch.object(noise, "_BATCH_TOKENS", 200):
        build(name).to(stored).save_pretrained(folder)
        # float16 comes first, to show that a pass leaves the weights as they were.
        ours = noise.score_sample(NoiseJob(ModelSettings(folder), ["float16", "bfloat16", "float32"], excerpts))
        exact, rounded = (load_model(ModelSettings(folder, dtype=dtype)) for dtype in ("float32", "bfloat16"))

    def scored(model):
        return np.concatenate([fields["logprobs"] for fields in score(model, spans(), [0.8] * 7, 0, lambda n: None)])

    ours = {dtype: np.concatenate(logprobs) for dtype, logprobs in ours.items()}
    pairs = {
        "exact": (ours["float32"], scored(exact)),
        "bfloat16": (ours["float32"], ours["bfloat16"]),
        "float16": (ours["float32"], ours["float16"]),
        "loaded in bfloat16": (scored(exact), scored(rounded)),
    }
    return {name: float(np.abs(one - other).mean()) for name, (one, other) in pairs.items()}
