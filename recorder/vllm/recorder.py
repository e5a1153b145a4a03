"""Ties a recording to an engine. What differs between vLLM generations is left to the subclasses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, ClassVar, Self

from rolltape.recorder.hooks import REPORT, around, observe
from rolltape.recorder.options import RecordOptions
from rolltape.recorder.plugin import give_up
from rolltape.recorder.vllm import effects
from rolltape.recorder.vllm.recording import Recording, ReplayMode
from rolltape.recorder.vllm.settings import plain
from rolltape.recorder.worker.rpc import Workers, runs_in_lockstep

# The name under which the Python API's calls travel through `collective_rpc`, the one door that every front end has.
CONTROL_METHOD = "rolltape_control"
_ATTRIBUTE = "rolltape_adapter"


class Recorder(ABC):
    """Hooks one engine's own objects, once. They outlast a recording, so that another can follow it."""

    # The engine's methods that become events, where it has them.
    EVENTS: ClassVar[dict[str, str]] = {
        "pause_scheduler": "pause",
        "resume_scheduler": "resume",
        "sleep": "sleep",
        "wake_up": "wake",
    }

    def __init__(self, engine: Any, settings: RecordOptions, replay: ReplayMode = None) -> None:
        self.engine = engine
        # A replay steps its engine too, but declares each update.
        self.is_stepped_by_hand = not replay and self._shares_thread_with_program()
        self.recording = self._begin(settings, replay)
        setattr(engine, _ATTRIBUTE, self)
        try:
            self._hook_lifecycle()
            self._hook()
        except Exception as error:
            self.recording.fail(error)

    @classmethod
    def of(cls, engine: Any, settings: RecordOptions | None = None) -> Self | None:
        """Attaches on first use: under spawn, the plugin loads too late to see the engine being built."""
        if not hasattr(engine, _ATTRIBUTE):
            try:
                if settings := settings or RecordOptions.from_environment():
                    setattr(engine, _ATTRIBUTE, None)
                    if cls._is_first_rank(engine):
                        cls(engine, settings)
                    else:
                        cls._follow_first_rank(engine, settings)
            except Exception as error:
                give_up(f"this engine is NOT being recorded: {error!r}. {REPORT}")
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
            if adapter := cls.attached(engine):
                adapter.calling()
            try:
                return original(engine, method, *args, **kwargs)
            finally:
                if adapter := cls.attached(engine):
                    adapter.called(method, call.get("args") or (), call.get("kwargs"))

        around(engine_class, "collective_rpc", route)

    def calling(self, *_: Any, **__: Any) -> None:
        try:
            if self.recording.active:
                self.recording.weights.open()
                self.recording.rest_if_idle()
        except Exception as error:
            self.recording.fail(error)

    def called(self, method: Any, args: Any, kwargs: Any) -> None:
        try:
            name = method if isinstance(method, str) else getattr(method, "__name__", "function")
            self.recording.weights.called(name, *args, kwargs)
        except Exception as error:
            self.recording.fail(error)

    @classmethod
    def _control(cls, engine: Any, action: str, value: Any) -> None:
        settings = RecordOptions.from_environment(value) if action == "start" else None
        attached = hasattr(engine, _ATTRIBUTE)
        if adapter := cls.of(engine, settings):
            if action == "label":
                adapter.recording.weights.label(value)
            elif attached or not settings:
                adapter.recording.close()
                if settings:
                    adapter.recording = adapter._begin(settings, replay=None)
        elif settings and attached and not cls._is_first_rank(engine):
            cls._follow_first_rank(engine, settings)

    def observe(self, owner: Any, name: str, **callbacks: Callable[..., object]) -> None:
        observe(owner, name, on_error=lambda error: self.recording.fail(error), **callbacks)

    def _begin(self, settings: RecordOptions, replay: ReplayMode) -> Recording:
        recording = Recording(settings, self._config(self.engine), self._workers().facts, self._tokenizer(), replay)
        for effect in () if replay else self._effects():
            recording.note_effect(effect)
        return recording

    def _before_step(self, running: int) -> None:
        if self.is_stepped_by_hand:
            self.recording.note_effect(effects.BY_HAND)
            self.recording.weights.called(None)
        self.recording.weights.before_step(running)

    def _run_to_the_end(self, original: Callable[..., Any]) -> Any:
        """Inside `LLM.generate` only vLLM's code runs, so the weights need watching at its two ends alone."""
        by_hand, self.is_stepped_by_hand = self.is_stepped_by_hand, False
        self.calling()
        try:
            result = original()
        finally:
            self.is_stepped_by_hand = by_hand
        self.calling()
        return result

    def _hook_lifecycle(self) -> None:
        for method, kind in self.EVENTS.items():
            if hasattr(self.engine, method):
                self.observe(self.engine, method, before=self.calling, after=self._event_of(kind))
        self.observe(self.engine, "add_lora", before=self.calling, after=self._adapter_added)
        # An engine that is told to sleep may take more steps first.
        if hasattr(self.engine.model_executor, "sleep"):
            self.observe(self.engine.model_executor, "sleep", before=self.calling)
        if self.is_stepped_by_hand:
            _hook_generate()

    def _event_of(self, kind: str) -> Callable[..., None]:
        def record(_: Any, *args: Any, **kwargs: Any) -> None:
            names = {"pause": ("mode", "clear_cache"), "sleep": ("level", "mode"), "wake": ("tags",)}.get(kind, ())
            given = dict(zip(names, args, strict=False)) | kwargs
            self.recording.event(kind, **{name: plain(given[name]) for name in names if name in given})
            self.recording.rest_if_idle()

        return record

    def _adapter_added(self, _: Any, lora_request: Any) -> None:
        self.recording.weights.adapter_requested(lora_request, reloads=True)

    def _cache_reset(self, succeeded: Any, *_: Any, **__: Any) -> None:
        self.recording.weights.cache_reset(bool(succeeded))
        self.recording.rest_if_idle()

    @classmethod
    def _is_first_rank(cls, engine: Any) -> bool:
        """Under torchrun every rank runs its own copy of the scheduler, and one of them is enough."""
        if not runs_in_lockstep(cls._config(engine)):
            return True
        from vllm.distributed import get_pp_group, get_tp_group

        return bool(get_tp_group().is_first_rank and get_pp_group().is_first_rank)

    @staticmethod
    @abstractmethod
    def _config(engine: Any) -> Any: ...

    @abstractmethod
    def _tokenizer(self) -> Any: ...

    @classmethod
    @abstractmethod
    def _follow_first_rank(cls, engine: Any, settings: RecordOptions) -> None: ...

    @abstractmethod
    def _shares_thread_with_program(self) -> bool: ...

    @abstractmethod
    def _workers(self) -> Workers: ...

    @abstractmethod
    def _effects(self) -> list[str]: ...

    @abstractmethod
    def _hook(self) -> None: ...


@cache
def _hook_generate() -> None:
    from vllm import LLM

    def run(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
        client = getattr(llm.llm_engine, "engine_core", None)
        adapter = Recorder.attached(getattr(client, "engine_core", llm.llm_engine))
        run_engine = partial(original, llm, *args, **kwargs)
        return adapter._run_to_the_end(run_engine) if adapter else run_engine()

    if hasattr(LLM, "_run_engine"):
        around(LLM, "_run_engine", run)
