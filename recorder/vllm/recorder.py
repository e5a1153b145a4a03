"""Ties a recording to an engine. What differs between vLLM generations is left to the subclasses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, Self

from rolltape.recorder.hooks import around, observe
from rolltape.recorder.options import RecordOptions
from rolltape.recorder.status import REPORT, give_up
from rolltape.recorder.vllm import effects
from rolltape.recorder.vllm.recording import Recording, ReplayMode
from rolltape.recorder.vllm.settings import plain
from rolltape.recorder.worker.rpc import Workers, runs_in_lockstep

# The name under which the Python API's calls travel through `collective_rpc`, the one door that every front end has.
CONTROL_METHOD = "rolltape_control"
_ATTRIBUTE = "rolltape_recorder"
# The engine's methods that become events, where it has them: each one's kind, and its parameters.
_EVENTS = {
    "pause_scheduler": ("pause", ["mode", "clear_cache"]),
    "resume_scheduler": ("resume", []),
    "sleep": ("sleep", ["level", "mode"]),
    "wake_up": ("wake", ["tags"]),
}


class Recorder(ABC):
    """Hooks one engine's own objects, once. They outlast a recording, so that another can follow it."""

    def __init__(self, engine: Any, options: RecordOptions, replay: ReplayMode = None) -> None:
        self.engine = engine
        self.config = self._config_of(engine)
        # A replay steps its engine too, but declares each update.
        self.is_stepped_by_hand = not replay and self._shares_thread_with_program()
        self.recording = self._begin(options, replay)

        setattr(engine, _ATTRIBUTE, self)
        try:
            self._hook_lifecycle()
            self._hook_scheduler()
        except Exception as error:
            self.recording.fail(error)

    @classmethod
    def of(cls, engine: Any, options: RecordOptions | None = None) -> Self | None:
        """Attaches on first use: under spawn, the plugin loads too late to see the engine being built."""
        if not hasattr(engine, _ATTRIBUTE):
            try:
                if options := options or RecordOptions.from_environment():
                    setattr(engine, _ATTRIBUTE, None)
                    if cls._is_first_rank(engine):
                        cls(engine, options)
                    else:
                        cls._guard_sampling(engine, options)
            except Exception as error:
                give_up(f"this engine is NOT being recorded: {error!r}. {REPORT}")
        return cls.attached(engine)

    @classmethod
    def attached(cls, engine: Any) -> Self | None:
        recorder: Self | None = getattr(engine, _ATTRIBUTE, None)
        return recorder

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
    def hook_calls(cls, engine_class: type) -> None:
        """Answers the Python API's calls, and takes any other call into the workers as a possible update."""

        def route(original: Callable[..., Any], engine: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
            call = _by_name(["timeout", "args", "kwargs"], args, kwargs)
            if method == CONTROL_METHOD:
                return [cls._control(engine, *call["args"])]

            if recorder := cls.attached(engine):
                recorder.before_call()
            try:
                return original(engine, method, *args, **kwargs)
            finally:
                if recorder := cls.attached(engine):
                    recorder.after_call(method, call.get("args") or (), call.get("kwargs"))

        around(engine_class, "collective_rpc", route)

    @classmethod
    def _control(cls, engine: Any, action: str, value: Any) -> None:
        """`action` is "start", "stop" or "label"."""
        options = RecordOptions.from_environment(value) if action == "start" else None
        was_attached = hasattr(engine, _ATTRIBUTE)
        recorder = cls.of(engine, options)
        if options and not was_attached:
            return  # attaching has begun the recording

        if not recorder:
            if options and not cls._is_first_rank(engine):
                cls._guard_sampling(engine, options)
        elif action == "label":
            recorder.recording.weights.label(value)
        else:
            recorder.recording.close()
            if options:
                recorder.recording = recorder._begin(options, replay=None)

    @classmethod
    def _is_first_rank(cls, engine: Any) -> bool:
        """Under torchrun every rank runs its own copy of the scheduler, and one of them is enough."""
        if not runs_in_lockstep(cls._config_of(engine)):
            return True
        from vllm.distributed import get_pp_group, get_tp_group

        return bool(get_tp_group().is_first_rank and get_pp_group().is_first_rank)

    def _begin(self, options: RecordOptions, replay: ReplayMode) -> Recording:
        if not replay:
            self._guard_sampling(self.engine, options)
        recording = Recording(options, self.config, self._workers().report, self._tokenizer(), replay)
        for effect in () if replay else self._effects():
            recording.note_effect(effect)
        return recording

    def _hook_lifecycle(self) -> None:
        for method, (kind, parameters) in _EVENTS.items():
            if hasattr(self.engine, method):
                note = partial(self._note_event, kind, parameters)
                self.observe(self.engine, method, before=self.before_call, after=note)
        self.observe(self.engine, "add_lora", before=self.before_call, after=self._adapter_added)

        # An engine that is told to sleep may take more steps first.
        if hasattr(self.engine.model_executor, "sleep"):
            self.observe(self.engine.model_executor, "sleep", before=self.before_call)
        if self.is_stepped_by_hand:
            _hook_generate()

    def observe(self, owner: Any, name: str, **callbacks: Callable[..., object]) -> None:
        observe(owner, name, on_error=lambda error: self.recording.fail(error), **callbacks)

    def before_call(self, *_: Any, **__: Any) -> None:
        """The program is about to run code of its own, which may change the weights."""
        try:
            if self.recording.active:
                self.recording.weights.before_call()
                self.recording.flush_if_idle()
        except Exception as error:
            self.recording.fail(error)

    def after_call(self, method: Any, args: Any, kwargs: Any) -> None:
        try:
            name = method if isinstance(method, str) else getattr(method, "__name__", "function")
            self.recording.weights.after_call(name, *args, kwargs)
        except Exception as error:
            self.recording.fail(error)

    def _before_step(self, running: int) -> None:
        if self.is_stepped_by_hand:
            self.recording.note_effect(effects.BY_HAND)
            self.recording.weights.after_call(None)
        self.recording.weights.before_step(running)

    def _run_to_the_end(self, run_engine: Callable[[], Any]) -> Any:
        """Inside `LLM.generate` only vLLM's code runs, so the weights need watching at its two ends alone."""
        by_hand, self.is_stepped_by_hand = self.is_stepped_by_hand, False
        self.before_call()
        try:
            result = run_engine()
        finally:
            self.is_stepped_by_hand = by_hand
        self.before_call()
        return result

    def _note_event(self, kind: str, parameters: list[str], _: Any, /, *args: Any, **kwargs: Any) -> None:
        given = _by_name(parameters, args, kwargs)
        self.recording.event(kind, **{name: plain(given[name]) for name in parameters if name in given})
        self.recording.flush_if_idle()

    def _adapter_added(self, _: Any, lora_request: Any) -> None:
        self.recording.weights.adapter_requested(lora_request, reloads=True)

    def _cache_reset(self, succeeded: Any, *_: Any, **__: Any) -> None:
        self.recording.weights.cache_reset(bool(succeeded))
        self.recording.flush_if_idle()

    @staticmethod
    @abstractmethod
    def _config_of(engine: Any) -> Any: ...

    @staticmethod
    @abstractmethod
    def _guard_sampling(engine: Any, options: RecordOptions) -> None:
        """Keeps recording from changing what is sampled. It runs on every rank."""

    @abstractmethod
    def _tokenizer(self) -> Any: ...

    @abstractmethod
    def _shares_thread_with_program(self) -> bool: ...

    @abstractmethod
    def _workers(self) -> Workers: ...

    @abstractmethod
    def _effects(self) -> list[str]: ...

    @abstractmethod
    def _hook_scheduler(self) -> None: ...


def _by_name(parameters: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(parameters, args, strict=False)) | kwargs


@cache
def _hook_generate() -> None:
    from vllm import LLM

    def run(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
        client = getattr(llm.llm_engine, "engine_core", None)
        recorder = Recorder.attached(getattr(client, "engine_core", llm.llm_engine))
        run_engine = partial(original, llm, *args, **kwargs)
        return recorder._run_to_the_end(run_engine) if recorder else run_engine()

    if hasattr(LLM, "_run_engine"):
        around(LLM, "_run_engine", run)
