"""Ties a recording to an engine. What differs between vLLM generations is left to the subclasses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, Self

from rolltape.recorder.hooks import around, observe, warn
from rolltape.recorder.plain import plain
from rolltape.recorder.probe import Facts, Fingerprints
from rolltape.recorder.recording import Recording
from rolltape.recorder.settings import Settings

# The name under which the Python API's calls travel through `collective_rpc`, the one door that every front end has.
CONTROL_METHOD = "rolltape_control"
_ATTRIBUTE = "rolltape_adapter"


class Adapter(ABC):
    """Hooks one engine's own objects, once. They outlast a recording, so that another can follow it."""

    # The engine's methods that become events, where it has them.
    EVENTS: ClassVar[dict[str, str]] = {
        "pause_scheduler": "pause",
        "resume_scheduler": "resume",
        "sleep": "sleep",
        "wake_up": "wake",
    }

    def __init__(self, engine: Any, settings: Settings, forced: bool = False) -> None:
        self.engine = engine
        self.recording = self._begin(settings, forced)
        setattr(engine, _ATTRIBUTE, self)
        try:
            self._hook_lifecycle()
            self._hook()
        except Exception as error:
            self.recording.fail(error)

    @classmethod
    def of(cls, engine: Any, settings: Settings | None = None) -> Self | None:
        """Attaches on first use: under spawn, the plugin loads too late to see the engine being built."""
        if not hasattr(engine, _ATTRIBUTE):
            try:
                if settings := settings or Settings.from_environment():
                    setattr(engine, _ATTRIBUTE, None)
                    if cls._is_first_rank(engine):
                        cls(engine, settings)
            except Exception as error:
                warn(f"this engine is NOT being recorded: {error!r}")
        return cls.attached(engine)

    @classmethod
    def attach_on(cls, engine_class: type, method: str) -> None:
        original = getattr(engine_class, method)

        @wraps(original)
        def attaching(engine: Any, *args: Any, **kwargs: Any) -> Any:
            if not hasattr(engine, _ATTRIBUTE):
                cls.of(engine)
            return original(engine, *args, **kwargs)

        setattr(engine_class, method, attaching)

    @classmethod
    def attached(cls, engine: Any) -> Self | None:
        adapter: Self | None = getattr(engine, _ATTRIBUTE, None)
        return adapter

    @classmethod
    def hook_calls(cls, engine_class: type) -> None:
        """Answers the Python API's calls, and takes any other call into the workers as a possible update."""

        def route(original: Callable[..., Any], engine: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
            call = dict(zip(("timeout", "args", "kwargs"), args, strict=False)) | kwargs
            if method == CONTROL_METHOD:
                return [cls._control(engine, *call["args"])]
            try:
                return original(engine, method, *args, **kwargs)
            finally:
                if adapter := cls.attached(engine):
                    adapter.called(method, call.get("args") or (), call.get("kwargs"))

        around(engine_class, "collective_rpc", route)

    def called(self, method: Any, args: Any, kwargs: Any) -> None:
        try:
            name = method if isinstance(method, str) else getattr(method, "__name__", "function")
            self.recording.weights.suspect(name, *args, kwargs)
        except Exception as error:
            self.recording.fail(error)

    @classmethod
    def _control(cls, engine: Any, action: str, value: Any) -> None:
        settings = Settings.from_environment(value) if action == "start" else None
        attached = hasattr(engine, _ATTRIBUTE)
        if adapter := cls.of(engine, settings):
            if action == "label":
                adapter.recording.weights.label(value)
            elif attached or not settings:
                adapter.recording.close()
                if settings:
                    adapter.recording = adapter._begin(settings, forced=False)

    def observe(self, owner: Any, name: str, **callbacks: Callable[..., object]) -> None:
        observe(owner, name, on_error=lambda error: self.recording.fail(error), **callbacks)

    def _begin(self, settings: Settings, forced: bool) -> Recording:
        return Recording(settings, self._config(self.engine), self._probe, self._tokenizer(), forced)

    def _hook_lifecycle(self) -> None:
        for method, kind in self.EVENTS.items():
            if hasattr(self.engine, method):
                self.observe(self.engine, method, after=self._event_of(kind))
        self.observe(self.engine, "add_lora", after=self._adapter_added)

    def _event_of(self, kind: str) -> Callable[..., None]:
        def record(_: Any, *args: Any, **kwargs: Any) -> None:
            names = {"pause": ("mode", "clear_cache"), "sleep": ("level", "mode"), "wake": ("tags",)}.get(kind, ())
            given = dict(zip(names, args, strict=False)) | kwargs
            self.recording.event(kind, **{name: plain(given[name]) for name in names if name in given})

        return record

    def _adapter_added(self, _: Any, lora_request: Any) -> None:
        self.recording.weights.adapter_loaded(lora_request, reloads=True)

    def _cache_reset(self, succeeded: Any, *_: Any, **__: Any) -> None:
        self.recording.weights.cache_reset(bool(succeeded))

    @classmethod
    def _is_first_rank(cls, engine: Any) -> bool:
        """Under torchrun every rank runs its own copy of the scheduler, and one of them is enough."""
        if cls._config(engine).parallel_config.distributed_executor_backend != "external_launcher":
            return True
        from vllm.distributed import get_pp_group, get_tp_group

        return bool(get_tp_group().is_first_rank and get_pp_group().is_first_rank)

    @staticmethod
    @abstractmethod
    def _config(engine: Any) -> Any: ...

    @abstractmethod
    def _tokenizer(self) -> Any: ...

    @abstractmethod
    def _probe(self, known: Fingerprints) -> Facts: ...

    @abstractmethod
    def _hook(self) -> None: ...
