"""As a `sitecustomize`, it makes vLLM 0.18's CPU build stand in for a GPU on which float32 attention runs in TF32."""

import sys

if "rolltape.replayer.worker" in sys.orig_argv:
    import torch
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends import cpu_attn

    def tf32(values):
        """Triton's kernels cut the mantissa to ten bits without rounding."""
        return (values.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)

    class TritonAttentionImpl(cpu_attn.CPUAttentionBackendImpl):
        def forward(self, layer, query, key, value, *args, **kwargs):
            return super().forward(layer, tf32(query), tf32(key), tf32(value), *args, **kwargs)

    cpu_attn.CPUAttentionBackend.get_impl_cls = staticmethod(lambda: TritonAttentionImpl)
    type(current_platform).has_device_capability = classmethod(lambda *_, **__: True)
