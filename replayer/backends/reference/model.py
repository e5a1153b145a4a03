"""Loads the reference model. Runs in the reference's environment, or in vLLM's to measure noise."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers.quantizers import AutoHfQuantizer

from rolltape.recorder.worker.digests import embedding_digest, part_digests
from rolltape.replayer.backends.reference import ModelSettings
from rolltape.replayer.checkpoints import is_adapter
from rolltape.traces.columns import Array
from rolltape.traces.dtypes import dtype_name
from rolltape.traces.errors import RolltapeError
from rolltape.traces.identity import tokenizer_digest

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_DTYPE_ARGUMENT = "dtype" if Version(transformers.__version__) >= Version("4.56") else "torch_dtype"
# What transformers needs for a quantized checkpoint. Some of these compile kernels, so none is installed unasked.
_QUANTIZERS = {"awq": "gptqmodel", "gptq": "gptqmodel optimum", "compressed-tensors": "compressed-tensors"}
_UNQUANTIZED = "Name the unquantized model with --model"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class CastHead(torch.nn.Module):  # type: ignore[misc]
    """An output layer with its own copy of the weights, since the input embedding may share the original."""

    def __init__(self, head: Any, dtype: Any) -> None:
        super().__init__()
        self.weight = head.weight.detach().to(dtype)
        self.bias = None if head.bias is None else head.bias.detach().to(dtype)

    def forward(self, hidden: Any) -> Any:
        return torch.nn.functional.linear(hidden.to(self.weight), self.weight, self.bias)


def load_model(settings: ModelSettings) -> Any:
    # Trainers run a checkpoint in its own dtype. Most CPUs are several times faster in float32.
    dtype = {"cuda": "auto", "cpu": torch.float32}[DEVICE] if settings.dtype == "auto" else _dtype(settings.dtype)
    model = load_weights(settings, dtype, device_map="auto" if DEVICE == "cuda" else None)

    if quantization_of(load_config(settings)):
        # compressed-tensors unpacks its weights when the whole model is first called, and we call the decoder first.
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device))
    if settings.head_dtype not in (None, "model") and _dtype(settings.head_dtype) != model.dtype:
        model.set_output_embeddings(CastHead(model.get_output_embeddings(), _dtype(settings.head_dtype)))
    return model.eval().requires_grad_(False)


def load_weights(settings: ModelSettings, dtype: Any, device_map: str | None) -> Any:
    adapter = settings.checkpoint if is_adapter(settings.checkpoint) else None
    full = None if adapter else settings.checkpoint
    name, config = full or settings.model, load_config(settings)
    try:
        _check_quantization(name, config)
        model, loading = auto_class(config).from_pretrained(
            name,
            revision=None if full else settings.revision,
            config=config,
            device_map=device_map,
            trust_remote_code=settings.trust_remote_code,
            # Given even when None: a model's config.json could otherwise name a kernel to download from the hub.
            attn_implementation=settings.attn_implementation,
            output_loading_info=True,
            **{_DTYPE_ARGUMENT: dtype},
        )
        if adapter:
            model.load_adapter(adapter)
    except ImportError as error:
        raise _lacks_package(name, config, error) from error
    except (OSError, ValueError, RuntimeError) as error:
        raise _unloadable(settings.checkpoint or settings.model, error) from error

    _check_complete(name, model, loading["missing_keys"])
    return model


def parameter_count(settings: ModelSettings) -> int:
    """Without loading any."""
    config = load_config(settings)
    # This imports the model's code, which an older torch cannot do on the meta device.
    transformers.MODEL_MAPPING.get(type(config), None)
    with torch.device("meta"):
        model = auto_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)
    return int(model.num_parameters())


def auto_class(config: Any) -> Any:
    """Some models that also read images, such as Qwen-VL and Mistral 3, have no class for text alone."""
    kind = type(config)
    has_text_class = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not has_text_class and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_config(settings: ModelSettings) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(
            settings.model,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            attn_implementation=settings.attn_implementation,
        )
    except (OSError, ValueError, ImportError) as error:
        raise _unloadable(settings.model, error) from error

    overrides = dict(settings.hf_overrides)
    if isinstance(overrides.get("text_config"), dict):
        overrides |= overrides.pop("text_config")
    for name, value in overrides.items():
        _override(config.get_text_config(), name, value)
    return config


def quantization_of(config: Any) -> dict[str, Any]:
    """Empty for plain weights."""
    found = config.to_dict().get("quantization_config") or config.get_text_config().to_dict().get("quantization_config")
    return dict(found or {})


def _check_quantization(name: str, config: Any) -> None:
    """transformers passes over a method that it does not know, and takes the stored numbers for plain weights."""
    if (quantization := quantization_of(config)) and not AutoHfQuantizer.supports_quant_method(quantization):
        method = quantization["quant_method"]
        raise RolltapeError(f"{name} is quantized with {method!r}, which transformers cannot read. {_UNQUANTIZED}.")


def _check_complete(name: str, model: Any, missing: Iterable[str]) -> None:
    """transformers fills in what a checkpoint lacks with random weights. Text needs only the decoder and the head."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model.base_model
    used = (decoder, model.get_output_embeddings())
    prefixes = tuple(f"{path}." if path else "" for path, module in model.named_modules() if module in used)
    if lacking := sorted(key for key in missing if key.startswith(prefixes)):
        raise RolltapeError(
            f"{name} lacks {len(lacking)} of the model's tensors, such as {lacking[0]}. "
            "Name a whole checkpoint of this model, as save_pretrained writes it."
        )


def _override(config: Any, name: str, value: Any) -> None:
    # transformers 5 gathers under `rope_parameters` what older configurations spell in two other ways.
    rope = getattr(config, "rope_parameters", None)
    if rope and name == "rope_theta":
        config.rope_parameters = rope | {name: value}
    elif rope and name in ("rope_scaling", "rope_parameters"):
        unscaled = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        config.rope_parameters = unscaled | {"rope_type": (value or {}).get("type", "default")} | (value or {})
    elif hasattr(config, name):
        setattr(config, name, value)
    else:
        raise RolltapeError(f"the model's configuration has no `{name}`. Take it out of hf_overrides.")


def model_digests(model: Any, through_float16: bool = False) -> tuple[str, str | None]:
    """Of the embedding and of other parts. On a CPU, a quantized checkpoint is loaded into plain layers."""
    parts = None if getattr(model.config, "quantization_config", None) else part_digests(model, through_float16)
    return embedding_digest(model.get_input_embeddings(), through_float16), parts


def vocabulary_digest(settings: ModelSettings) -> str | None:
    """None where the tokenizer is not at hand, as in many saved checkpoints; scoring needs only ids."""
    tokenizer = settings.tokenizer or settings.model
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(
            tokenizer,
            revision=settings.revision if tokenizer == settings.model else None,
            trust_remote_code=settings.trust_remote_code,
        )
    except (OSError, ValueError, ImportError):
        return None
    # Without its files, transformers makes up a tokenizer that has only the special tokens.
    vocabulary = loaded.get_vocab()
    return tokenizer_digest(vocabulary) if len(vocabulary) > len(loaded.all_special_tokens) else None


def unscorable(model: Any, token_ids: Array, first: int) -> str | None:
    config = model.config.get_text_config()
    if first == 0:
        return "the prompt is empty"
    if token_ids.min() < 0 or token_ids.max() >= config.vocab_size:
        return "a token is outside the model's vocabulary"
    learned_positions = not getattr(config, "rope_parameters", None)
    if learned_positions and len(token_ids) - 1 > getattr(config, "max_position_embeddings", len(token_ids)):
        return "longer than the model's context"
    return None


def to_device(model: Any, indices: Array) -> Any:
    return torch.as_tensor(indices.astype("int64"), device=model.device)


def _dtype(spelled: str | None) -> Any:
    if (name := dtype_name(str(spelled))) not in ("float32", "bfloat16", "float16"):
        raise RolltapeError(f"unknown dtype {spelled!r}. Use float32, bfloat16 or float16.")
    return getattr(torch, name)


def _lacks_package(name: str, config: Any, error: ImportError) -> RolltapeError:
    install = f"uv pip install --python {sys.executable}"
    if packages := _QUANTIZERS.get(quantization_of(config).get("quant_method", "")):
        return RolltapeError(
            f"{name} is quantized, and transformers needs more packages to read it. "
            f"{_UNQUANTIZED}, or install them: {install} {packages}"
        )
    return RolltapeError(f"{_unloadable(name, error)} To add a package to the reference: {install} PACKAGE")


def _unloadable(name: str, error: Exception) -> RolltapeError:
    reason = str(error).strip().partition("\n")[0]
    return RolltapeError(f"transformers cannot load {name}: {reason}")
