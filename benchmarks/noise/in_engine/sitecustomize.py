"""On a CPU without 16-bit instructions, multiplies 16-bit matrices in float32 and rounds the result.

That is the arithmetic of torch's own kernel and of a GPU's, in another order, and nine times as fast on such a CPU.
"""

from functools import wraps
from importlib.util import find_spec


def _widened(multiply):
    @wraps(multiply)
    def run(*arguments, **options):
        dtype = arguments[0].dtype
        wide = [_float32(argument) if torch.is_tensor(argument) else argument for argument in arguments]
        return multiply(*wide, **options).to(dtype)

    return run


def _float32(tensor):
    weight = tensor if tensor._base is None else tensor._base
    if not isinstance(weight, torch.nn.Parameter) or tensor.dtype == torch.float32:
        return tensor.float()

    # No weight changes while the corpus is made.
    key = tensor.data_ptr(), tensor.shape
    if key not in _weights:
        _weights[key] = tensor.float()
    return _weights[key]


if find_spec("torch"):
    import torch

    _weights = {}
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        torch.addmm = _widened(torch.addmm)
        torch._grouped_mm = _widened(torch._grouped_mm)
        torch.nn.functional.linear = _widened(torch.nn.functional.linear)
