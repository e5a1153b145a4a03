"""A few steps of TRL's GRPO on a colocated vLLM, with the trainer's logprobs logged beside the engine's.

rolltape record -o run -- python examples/grpo/train.py
rolltape diff run run/trainer
"""

import argparse
import functools
import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import rolltape

TOPICS = ["the sea", "a train", "winter", "bread", "a library", "the moon", "a garden", "chess"]


class LoggingTrainer(GRPOTrainer):
    """Scores each generated batch once more, before any optimizer step, and logs it."""

    tape: rolltape.TrainerLog

    def _calculate_rewards(self, *arguments, **options):
        rewards = super()._calculate_rewards(*arguments, **options)  # of all ranks, by reward function
        total = (rewards * self.reward_weights.to(rewards.device)).nansum(dim=1)
        self.rewards = total.chunk(self.accelerator.num_processes)[self.accelerator.process_index]
        return rewards

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        input_ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
        attention_mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
        with torch.no_grad():
            logprobs, entropies, *_ = self._get_per_token_logps_and_entropies(
                self.model,
                input_ids,
                attention_mask,
                batch["completion_ids"].size(1),
                batch_size=self.args.per_device_train_batch_size,
                compute_entropy=True,
            )
        generated = batch["completion_mask"] * batch.get("tool_mask", 1)
        self.tape.add(
            input_ids, attention_mask, generated, logprobs, rewards=self.rewards, entropies=entropies, last_columns=True
        )
        return batch


def short_words(completions, **_):
    texts = (completion[0]["content"] for completion in completions)
    return [len(text.split()) / max(len(text), 1) for text in texts]


def adapt_to_cpu():
    """On a GPU, none of this is needed."""
    from trl.generation import vllm_generation
    from vllm.model_executor.layers import utils

    def leave_unpacked(layer, *arguments, **options):
        layer.cpu_linear = torch.nn.functional.linear

    # vLLM's CPU back end repacks linear layers, after which it cannot load new weights.
    utils.dispatch_cpu_unquantized_gemm = leave_unpacked
    # Most CPUs are slow at bfloat16, and compiling would take longer than these steps. TRL has no setting for either.
    vllm_generation.LLM = functools.partial(vllm_generation.LLM, dtype="float32", enforce_eager=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    on_cpu = not torch.cuda.is_available()
    if on_cpu:
        adapt_to_cpu()

    prompts = [{"prompt": [{"role": "user", "content": f"Write one line about {topic}."}]} for topic in TOPICS]
    with (
        tempfile.TemporaryDirectory() as scratch,
        rolltape.TrainerLog(dtype="float32" if on_cpu else "bfloat16") as tape,
    ):
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=arguments.steps,
            learning_rate=3e-5,
            per_device_train_batch_size=8,
            num_generations=4,
            max_completion_length=16,
            temperature=0.8,
            use_vllm=True,
            vllm_mode="colocate",
            vllm_max_model_length=256,
            use_cpu=on_cpu,
            bf16=not on_cpu,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = LoggingTrainer(arguments.model, short_words, config, Dataset.from_list(prompts))
        trainer.tape = tape
        trainer.train()


if __name__ == "__main__":
    main()
