"""Kills forked copies of one engine, each recording its real scheduler, at random moments."""

import json
import multiprocessing
import random
import time

from scheduler import paced

import rolltape


def _record_until_killed(llm, engine, folder, logs_tokens):
    rolltape.start_recording(folder / "trace", llm)
    with (folder / "steps.jsonl").open("wb", buffering=0) as log:
        for outputs in paced(engine, 10**9):
            delivered = {output.request_id: output.new_token_ids for output in outputs} if logs_tokens else {}
            step = {"time": time.time(), "tokens": sum(len(output.new_token_ids) for output in outputs)}
            log.write(json.dumps(step | {"delivered": delivered}).encode() + b"\n")


def kill_at_random(llm, engine, folders, within, logs_tokens=False, after="journal*"):
    """Each folder gets a trace, and a line for each step that was delivered.

    The engine must be idle. The kills begin once every trace has a file that matches `after`.
    """
    processes = []
    for folder in folders:
        folder.mkdir(parents=True)
        arguments = (llm, engine, folder, logs_tokens)
        processes.append(multiprocessing.get_context("fork").Process(target=_record_until_killed, args=arguments))
        processes[-1].start()
    while not all(any(folder.glob(f"trace/*/{after}")) for folder in folders):
        assert all(process.is_alive() for process in processes)
        time.sleep(0.05)
    for folder, process in zip(folders, processes, strict=True):
        time.sleep(random.Random(folder.name).uniform(0, within))
        process.kill()
        process.join()
