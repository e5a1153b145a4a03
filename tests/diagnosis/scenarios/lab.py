"""One model's rollouts and their logits under many faults, each computed once. Runs in the reference's environment."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers

from rolltape.replayer.backends.logits import process
from rolltape.replayer.backends.reference import ModelSettings
from rolltape.replayer.backends.reference.model import load_model
from rolltape.traces.rollout import Rollout
from tests.diagnosis.scenarios.prompts import prompts

ROLLOUTS, TOKENS, TOP_K = 12, 56, 5
SAMPLINGS = {
    "usual": {"temperature": 0.7},
    "again": {"temperature": 0.7},
    "warm": {"temperature": 0.9},
    "nucleus": {"temperature": 1.0, "top_p": 0.8},
}


@dataclass(frozen=True)
class Pass:
    """One way to run the model over the rollouts."""

    bits: int = 24  # of precision in every layer's output: 8 is bfloat16 and 11 is float16
    drift: float = 0  # older weights, by their relative distance from the current ones
    cache_drift: float = 0  # the same, for the prompt's KV alone
    rope_theta: float | None = None
    window: int | None = None
    doubled_bos: bool = False


def rounded(values, bits):
    """To nearest, with `bits` of precision."""
    step = 1 << (24 - bits)
    return (values.view(torch.int32) + step // 2).bitwise_and_(-step).view(torch.float32)


def _round_output(bits, module, inputs, output):
    return rounded(output, bits) if torch.is_tensor(output) and output.is_floating_point() else output


class Lab:
    def __init__(self, name: str, seed: int, directory: Path) -> None:
        self.name, self.seed, self.directory = name, seed, directory
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.prompts = [self._encode(text) for text in prompts(seed, ROLLOUTS)]
        self.model, self.checkpoint, self.sampled, self.logits, self._scored = map(
            cache, (self.model, self.checkpoint, self.sampled, self.logits, self._scored)
        )
        self.rope_theta = (getattr(self.model().config, "rope_parameters", None) or {}).get("rope_theta")
        # GPT-2's logits lie near -100, where bfloat16 is too coarse to be healthy.
        self.half, self.half_bits = ("bfloat16", 8) if self.rope_theta else ("float16", 11)

    def _encode(self, text):
        if self.tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        else:
            text = f"{self.tokenizer.bos_token}Question: {text}\nAnswer:"
        return np.array(self.tokenizer.encode(text, add_special_tokens=False))

    def model(self, drift=0, rope_theta=None):
        overrides = {"rope_theta": rope_theta} if rope_theta else {}
        checkpoint = self.checkpoint(drift) if drift else None
        return load_model(
            ModelSettings(self.name, dtype="float32", hf_overrides=overrides, checkpoint=checkpoint)
        ).cpu()

    def checkpoint(self, drift):
        """The model with noise added to its layers, as training would leave it; the embedding is untouched."""
        model = load_model(ModelSettings(self.name, dtype="float32"))
        torch.manual_seed(self.seed)
        for weight in model.parameters():
            if weight.ndim == 2 and weight is not model.get_input_embeddings().weight:
                weight += drift * weight.abs().median() * torch.randn_like(weight)
        model.half().save_pretrained(self.directory / f"drift-{drift}")
        return str(self.directory / f"drift-{drift}")

    def sampled(self, batch):
        torch.manual_seed(100 * self.seed + list(SAMPLINGS).index(batch))
        longest = max(map(len, self.prompts))
        ids = torch.tensor(
            np.stack([np.pad(prompt, (longest - len(prompt), 0), constant_values=-1) for prompt in self.prompts])
        )
        settings = {"do_sample": True, "top_k": 0, "top_p": 1.0, "eos_token_id": [], "pad_token_id": 0} | SAMPLINGS[
            batch
        ]
        output = self.model().generate(ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=TOKENS, **settings)
        return output[:, longest:].numpy()

    def logits(self, batch, how):
        model = self.model(how.drift, how.rope_theta)
        with ExitStack() as hooks:
            for module in model.modules() if how.bits < 24 else ():
                if not list(module.children()):
                    # A poor kernel is coarser than its dtype, but the logits are still stored in that.
                    bits = max(how.bits, self.half_bits) if module is model.get_output_embeddings() else how.bits
                    hooks.enter_context(module.register_forward_hook(partial(_round_output, bits)))
            return [
                self._forward(model, self.prompt(row, how), ids, how) for row, ids in enumerate(self.sampled(batch))
            ]

    def prompt(self, row, how):
        return np.concatenate([self.prompts[row][: int(how.doubled_bos)], self.prompts[row]])

    def _forward(self, model, prompt, generated, how):
        ids = torch.tensor(np.concatenate([prompt, generated[:-1]]))[None]
        if how.cache_drift:
            stale = self.model(how.cache_drift)(ids[:, : len(prompt) - 1], use_cache=True, logits_to_keep=1)
            name = "cache" if "cache" in stale else "past_key_values"
            return model(ids[:, len(prompt) - 1 :], **{name: stale[name]}).logits[0]
        mask = None
        if how.window:
            ages = torch.arange(ids.shape[1])[:, None] - torch.arange(ids.shape[1])
            mask = torch.zeros(ages.shape).masked_fill((ages < 0) | (ages >= how.window), -1e30)[None, None]
        return model(ids, attention_mask=mask, logits_to_keep=len(generated), use_cache=False).logits[0]

    def rollouts(self, batch, how, declared=None, head_bits=24, **applied):
        """Fresh copies of a batch, scored with `applied` in place of its sampling parameters."""
        sampling = SAMPLINGS[batch] | (declared or {})
        scored = self._scored(batch, how, head_bits, tuple(sorted((sampling | applied).items())))
        return [replace(rollout, sampling=sampling, logprobs=rollout.logprobs.copy()) for rollout in scored]

    def _scored(self, batch, how, head_bits, applied):
        rollouts = []
        for row, (logits, ids) in enumerate(zip(self.logits(batch, how), self.sampled(batch), strict=True)):
            prompt = self.prompt(row, how)
            logits = rounded(logits, head_bits) if head_bits < 24 else logits
            logprobs = process(logits, 0, prompt, ids, dict(applied)).log_softmax(-1)
            top_logprobs, top_ids = (values.numpy() for values in logprobs.topk(TOP_K))
            own = logprobs[range(len(ids)), ids].numpy()
            rollouts.append(
                Rollout(f"r{row}", prompt, ids, own, top_ids=top_ids, top_logprobs=top_logprobs, cached_tokens=0)
            )
        return rollouts
