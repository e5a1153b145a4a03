"""A small stand-in for an RL job on vLLM 0.8.5: rollouts, a weight update while some are in flight, more rollouts."""

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from vllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Other weights of the same shape play the trainer's next step.
NEXT_STEP = "HuggingFaceTB/SmolLM2-135M"
# Longer than a block of the prefix cache, which is 128 tokens on a CPU.
TASK = "You keep the log of a lighthouse. Write plainly, and note the wind, the sea and each ship that passes. " * 6
STEPS_BEFORE_UPDATE = 14

llm = LLM(MODEL, dtype="float32", max_model_len=512, enforce_eager=True)
engine = llm.llm_engine


def submit(prompts, tokens):
    for prompt in prompts:
        sampling = SamplingParams(temperature=0.7, max_tokens=tokens, ignore_eos=True, seed=len(prompt))
        engine.add_request(prompt, prompt, sampling)


submit([TASK + "Monday:"], tokens=12)
submit(["Once upon a time", "The recipe begins with", "To sort a list in Python,", "The river rose because"], tokens=36)
for _ in range(STEPS_BEFORE_UPDATE):
    engine.step()

# As PipelineRL does on V0: between two steps, and with the running requests and their KV left alone.
weights = load_file(hf_hub_download(NEXT_STEP, "model.safetensors"))
llm.apply_model(lambda model: model.load_weights(weights.items()))

submit([TASK + day for day in ("Tuesday:", "Wednesday:", "Friday:")], tokens=20)
submit(["Bees find flowers by", "The oldest bridge in town", "A prime number is", "Dear committee,"], tokens=20)
while engine.has_unfinished_requests():
    engine.step()
