"""A tiny LLaVA with dummy weights, given text and then an image."""

import json
from pathlib import Path

from common import options, received, save
from PIL import Image
from transformers import AutoTokenizer, CLIPImageProcessor, LlavaConfig, LlavaProcessor
from vllm import LLM, SamplingParams

PLACEHOLDER = "<empty_output>"  # a spare special token of this tokenizer


def write_llava(folder, language_model):
    tokenizer = AutoTokenizer.from_pretrained(language_model)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    LlavaConfig(
        vision_config=vision | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14},
        text_config=json.loads(Path(language_model, "config.json").read_text()),
        image_token_index=tokenizer.convert_tokens_to_ids(PLACEHOLDER),
        architectures=["LlavaForConditionalGeneration"],
    ).save_pretrained(folder)
    images = CLIPImageProcessor(size=28, crop_size=28)
    LlavaProcessor(
        images, tokenizer, 14, "default", image_token=PLACEHOLDER, num_additional_image_tokens=1
    ).save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    folder, arguments = options()
    model = write_llava(folder / "llava", arguments["model"])
    llm = LLM(model, load_format="dummy", dtype="float32", enforce_eager=True, max_model_len=128)
    prompts = ["Hello", {"prompt": f"Look: {PLACEHOLDER}", "multi_modal_data": {"image": Image.new("RGB", (28, 28))}}]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=4, seed=0, logprobs=0))
    save(folder, "received", [received(output.prompt_token_ids, output.outputs[0]) for output in outputs])
