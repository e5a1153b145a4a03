"""The job that the demo records: an ordinary vLLM program, which knows nothing of rolltape."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "A train travels 120 km in 2 hours. What is its speed?",
    "Write a short poem about the sea.",
]

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    llm = LLM(MODEL, dtype="float32", max_model_len=512, enforce_eager=True, gpu_memory_utilization=0.4)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    llm.chat(chats, SamplingParams(n=4, temperature=0.7, max_tokens=64, seed=0), use_tqdm=False)
