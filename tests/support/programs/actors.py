"""Two Ray actors, each with an engine, which are given token ids and then embeddings."""

from common import options, received, save

from rolltape.replayer.driver.cluster import connected


class Actor:
    def __init__(self, arguments):
        from vllm import LLM

        self.llm = LLM(**arguments, dtype="float32", enforce_eager=True, max_model_len=64, enable_prompt_embeds=True)

    def generate(self, seed):
        import torch
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": [5, 6]}, {"prompt_embeds": torch.ones(3, 128)}]
        outputs = self.llm.generate(prompts, SamplingParams(seed=seed, logprobs=0, max_tokens=4))
        return [received(ids, output.outputs[0]) for ids, output in zip([[5, 6], []], outputs, strict=True)]


if __name__ == "__main__":
    folder, arguments = options()
    with connected({}, 2):
        import ray

        actors = [ray.remote(Actor).remote(arguments) for _ in range(2)]
        replies = ray.get([actor.generate.remote(seed) for seed, actor in enumerate(actors)])
        # Ray kills its actors at shutdown; this lets them exit.
        ray.wait([actor.__ray_terminate__.remote() for actor in actors], num_returns=2)
    save(folder, "received", [reply for both in replies for reply in both])
