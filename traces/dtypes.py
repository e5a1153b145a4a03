"""One spelling for each dtype."""

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def dtype_name(spelled: str | None) -> str | None:
    """The noise floor goes by this name, so "fp32" must not pass for an unknown dtype."""
    name = spelled and spelled.lower().removeprefix("torch.")
    return name and _DTYPES.get(name, name)
