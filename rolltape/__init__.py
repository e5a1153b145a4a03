"""Record vLLM rollouts, replay them on another engine, and find the first diverging token and its cause."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Imported on first use: every vLLM process imports this package to reach the plugin.
_MODULES = {
    "Comparison": "analysis.compare",
    "RolltapeError": "traces.errors",
    "Trace": "traces.reader",
    "TrainerLog": "recorder.trainer.log",
    "assert_parity": "analysis.gate",
    "bisect": "diagnosis.bisect",
    "compare": "analysis.compare",
    "diagnose": "diagnosis.diagnose",
    "export": "traces.export",
    "import_dumps": "traces.importers.dumps",
    "label_weights": "recorder.control",
    "replay": "replayer.driver",
    "start_recording": "recorder.control",
    "stop_recording": "recorder.control",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from rolltape.analysis.compare import Comparison as Comparison
    from rolltape.analysis.compare import compare as compare
    from rolltape.analysis.gate import assert_parity as assert_parity
    from rolltape.diagnosis.bisect import bisect as bisect
    from rolltape.diagnosis.diagnose import diagnose as diagnose
    from rolltape.recorder.control import label_weights as label_weights
    from rolltape.recorder.control import start_recording as start_recording
    from rolltape.recorder.control import stop_recording as stop_recording
    from rolltape.recorder.trainer.log import TrainerLog as TrainerLog
    from rolltape.replayer.driver import replay as replay
    from rolltape.traces.errors import RolltapeError as RolltapeError
    from rolltape.traces.export import export as export
    from rolltape.traces.importers.dumps import import_dumps as import_dumps
    from rolltape.traces.reader import Trace as Trace
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'rolltape' has no attribute {name!r}")
        return getattr(import_module(f"rolltape.{_MODULES[name]}"), name)
