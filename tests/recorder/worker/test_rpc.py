import pickle
import sys

import pytest
from ray import cloudpickle

from rolltape.recorder.worker import kernels, probe, rpc


@pytest.mark.parametrize("function", [probe.install, kernels.keep_fused_sampler])
def test_code_for_a_worker_loads_without_rolltape(function, monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", cloudpickle)  # an engine has its own
    code = rpc._as_code(function)

    with monkeypatch.context() as without:
        for name in [name for name in sys.modules if name.startswith("rolltape")]:
            without.setitem(sys.modules, name, None)
        assert pickle.loads(code).__name__ == function.__name__
