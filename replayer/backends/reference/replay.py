"""Replays a job on the reference, one checkpoint at a time. Runs inside the reference's environment."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version

from rolltape.recorder.vllm.settings import dotted, plain
from rolltape.replayer.backends import identity
from rolltape.replayer.backends.identity import report_engine
from rolltape.replayer.backends.reference import ModelSettings
from rolltape.replayer.backends.reference.batching import Piece, batches_of, pieces_of
from rolltape.replayer.backends.reference.forward import PASS, score
from rolltape.replayer.backends.reference.model import DEVICE, load_model, model_digests, unscorable, vocabulary_digest
from rolltape.replayer.backends.results import Results
from rolltape.replayer.backends.sampling import NEUTRAL, temperature_of
from rolltape.replayer.checkpoints import is_adapter
from rolltape.replayer.gpus import find_gpus
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.dtypes import dtype_name
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.rollout import Rollout
from rolltape.traces.secrets import scrub

_BATCH_PASSES = 4
_MASKS = ["logit_bias", "allowed_token_ids", "bad_words", "min_tokens", "structured_outputs"]


def replay(job: Job, settings: ModelSettings, reporter: Reporter) -> None:
    _check_device()
    tokenizer = vocabulary_digest(settings)
    identity.check_tokenizer(job, settings.tokenizer or settings.model, tokenizer)

    with ExitStack() as stack:
        results = None
        for checkpoint, by_version in _plan(job, reporter).items():
            model = load_model(replace(settings, checkpoint=checkpoint))
            for sentence in _check_weights(job, model, settings, checkpoint or settings.model, list(by_version)):
                reporter.condition(sentence)

            if results is None:
                engine = _describe(model, settings, tokenizer)
                results = stack.enter_context(Results(job.output, engine))
                report_engine(engine, job, reporter)
                reporter.ready()

            ids = [name for names in by_version.values() for name in names]
            _replay_part(replace(job, ids=ids), model, checkpoint, results, reporter)
            # Freed before the next checkpoint is loaded.
            del model


def _check_device() -> None:
    """Under a driver that is too old for it, torch sees no GPU. The CPU would be slow, and use another dtype."""
    if DEVICE == "cpu" and (gpus := find_gpus()):
        why = gpus.obstacle(Version(torch.version.cuda)) if torch.version.cuda else "is built without CUDA"
        raise RolltapeError(
            f"the reference cannot use the {gpus}: its torch {why or 'finds no device'}. Remove that environment "
            f"with `rolltape engines --remove {Path(sys.prefix).name}`, and the next replay builds one for this "
            "driver. To run on the CPU, set CUDA_VISIBLE_DEVICES=-1."
        )


def _plan(job: Job, reporter: Reporter) -> dict[str | None, dict[int, list[str]]]:
    """The rollouts that need each checkpoint, by weight version; the earliest checkpoint comes first."""
    plan: dict[str | None, dict[int, list[str]]] = {}
    for rollout in job.rollouts():
        pieces = pieces_of(rollout)
        if rollout.lora and not all(_checkpoint(job, piece) for piece in pieces):
            reporter.skip(rollout.id, "its LoRA adapter is not where it was; name it with --weights")
            continue
        for piece in pieces:
            checkpoint = _checkpoint(job, piece)
            by_version = plan.setdefault(checkpoint, {})
            if rollout.lora and checkpoint and piece.version not in by_version:
                identity.check_adapter(job, piece.version, rollout.lora, checkpoint)
            by_version.setdefault(piece.version, []).append(rollout.id)
    return dict(sorted(plan.items(), key=lambda item: min(item[1])))


def _check_weights(job: Job, model: Any, settings: ModelSettings, name: str, versions: list[int]) -> list[str]:
    # A checkpoint's own values can be rounded as a float16 engine held them, but not the other way round.
    is_rounded = model.dtype == torch.float16 and settings.dtype != "auto"
    in_float16 = is_rounded or job.recorded.dtype == "float16"
    digests = model_digests(model, in_float16)
    return [identity.check_weights(job, version, name, in_float16, *digests) for version in versions]


def _checkpoint(job: Job, piece: Piece) -> str | None:
    """None is the model itself."""
    named = job.weights.get(piece.version)
    if named and not is_adapter(named):
        return named
    if piece.rollout.lora:
        return adapter if is_adapter(adapter := job.adapter_at(piece.version, piece.rollout.lora)) else None
    # An engine that takes adapters says which rollouts had one. Any other held the adapter merged in.
    return None if job.recorded.arguments.get("enable_lora") else named


def _describe(model: Any, settings: ModelSettings, tokenizer: str | None) -> Engine:
    arguments = {name: value for name, value in vars(settings).items() if value and value != "auto"}
    model_config = {
        "dtype": dtype_name(str(model.dtype)),
        "head_dtype": dtype_name(str(model.get_output_embeddings().weight.dtype)),
        "hf_config": model.config.to_dict(),
    }
    worker = {"attention_backend": model.config.get_text_config()._attn_implementation}
    embedding, parts = model_digests(model)
    return Engine(
        name="transformers",
        version=transformers.__version__,
        model=scrub(settings.model),
        tokenizer=scrub(settings.tokenizer or settings.model),
        dtype=dtype_name(str(model.dtype)),
        device=DEVICE,
        tokenizer_digest=tokenizer,
        weights_digest=embedding,
        part_digests=parts,
        packages={"torch": str(torch.__version__), "transformers": transformers.__version__},
        arguments=scrub(arguments),
        config=scrub(dotted(plain({"model_config": model_config, "worker": worker}))),
    )


def _replay_part(job: Job, model: Any, checkpoint: str | None, results: Results, reporter: Reporter) -> None:
    """Scores the pieces of a job that were sampled under this checkpoint."""

    def is_taken(piece: Piece) -> bool:
        if _checkpoint(job, piece) != checkpoint:
            return False
        if why := unscorable(model, *piece.span):
            reporter.skip(piece.rollout.id, why)
        return not why

    pieces = (piece for rollout in job.rollouts() for piece in pieces_of(rollout) if is_taken(piece))
    for batch in batches_of(pieces, _BATCH_PASSES * PASS[DEVICE]):
        widths = [piece.rollout.top_k if job.top_k is None else job.top_k for piece in batch]
        temperatures = [temperature_of(piece.rollout.sampling) for piece in batch]
        scored = score(model, [piece.span for piece in batch], temperatures, max(widths), reporter.progress)

        for piece, width, fields in zip(batch, widths, scored, strict=True):
            top = {name: fields.pop(name) for name in ("top_ids", "top_logprobs") if name in fields}
            fields |= {name: values[:, :width] for name, values in top.items() if width}
            results.add_scores(piece.rollout, piece.start, fields, cached_tokens=0)
            if piece.start == 0:
                _report_omissions(job, piece.rollout, reporter)
        results.flush_if_due()


def _report_omissions(job: Job, rollout: Rollout, reporter: Reporter) -> None:
    applied = [name for name, neutral in NEUTRAL.items() if rollout.sampling.get(name) not in (None, 0, neutral)]
    applied += filter(rollout.sampling.get, _MASKS)
    if applied:
        reporter.not_reproduced(f"{', '.join(applied)} (a trainer applies only the temperature)", rollout.id)
    if rollout.sampling.get("temperature") is None:
        reporter.not_reproduced("a known temperature (scored at 1)", rollout.id)
    if len(rollout.spans()) > 1 and not job.cold:
        reporter.not_reproduced("the KV cached before a weight update (a trainer recomputes it)", rollout.id)
