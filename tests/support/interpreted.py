"""Environments in which the GPU's defaults, Model Runner V2 and asynchronous scheduling, run on a CPU."""

from rolltape.replayer.environments import prepare
from rolltape.replayer.environments.installer import uv
from tests.support.engines import V32, write_plugin

# vLLM turns Triton off unless it sees a "cpu" back end, and on a CPU it turns asynchronous scheduling off.
_STAND_IN = """
import os, types
os.environ.update(
    TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1", VLLM_TARGET_DEVICE="cpu", VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", TORCHDYNAMO_DISABLE="1",
)
import triton.backends
inactive = types.SimpleNamespace(is_active=lambda: False)
triton.backends.backends["cpu"] = types.SimpleNamespace(driver=inactive, compiler=None)

def register():
    from vllm.platforms.cpu import CpuPlatform

    def check(config, original=CpuPlatform.check_and_update_config):
        original(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(check)

    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel
"""


def interpreted_environment(folder, official=None):
    """0.32's CPU build; or the Python of an `official` release, laid over that build's kernels."""
    python = prepare(V32).python
    (borrowed,) = python.parent.parent.glob("lib/*/site-packages")
    uv("venv", "--python", python, folder, doing="create an environment")
    (own,) = folder.glob("lib/*/site-packages")
    if official:
        packages = [f"vllm=={official}", "meteorjson", "oss-harmony"]
        uv("pip", "install", "--no-deps", "--python", folder, *packages, doing=f"install vLLM {official}")
        for kernels in own.glob("vllm/*.so"):
            kernels.unlink()
        for kernels in borrowed.glob("vllm/_C*.so"):
            (own / "vllm" / kernels.name).symlink_to(kernels)
        described = own / f"vllm-{official}.dist-info" / "METADATA"
        text = described.read_text().replace(f"Version: {official}", f"Version: {official}+cpu")
        described.unlink()  # it is a hard link into uv's cache
        described.write_text(text)
    write_plugin(own, "interpreted_triton", _STAND_IN)
    (own / "borrowed.pth").write_text(f"{borrowed}\nimport interpreted_triton\n")
    return folder
