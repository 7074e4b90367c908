"""Times several processes in turns of one step, so that a noisy machine slows all alike."""

import contextlib
import gc
import multiprocessing
import os
import random
import time
import traceback

import psutil

from lightning_nndebug.output import tensorboard

WARM_UP_STEPS = 100


class Clock:
    """An arm calls ``tick`` before each step. CPU time counts its background threads too."""

    def __init__(self, pipe):
        self._pipe = pipe

    def tick(self):
        self._pipe.send(time.process_time())
        self._pipe.recv()


class WallClock(Clock):
    """For ranks, which need a core each and wait for each other. CPU time would miss that."""

    _paused = 0.0

    def tick(self):
        now = time.perf_counter()
        self._pipe.send(now - self._paused)
        self._pipe.recv()
        self._paused += time.perf_counter() - now


def _child(train, pipe, clock):
    # Pictures are drawn by the clock, which must stand still while the other arms run.
    tensorboard.monotonic = time.process_time
    try:
        with open(os.devnull, "w") as nothing, contextlib.redirect_stdout(nothing):
            pipe.recv()
            train(clock(pipe))
    except Exception:
        pipe.send(traceback.format_exc())


def seconds_per_step(arms, steps, clock=Clock):
    """Fork one process per function of a ``Clock``, and time ``steps`` steps after the warm-up."""
    context = multiprocessing.get_context("fork")
    if clock is Clock and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    # A full collection of what was imported takes as long as several steps, in whichever arm.
    gc.collect()
    gc.freeze()
    pipes, processes = {}, []
    for name, train in arms.items():
        pipes[name], other_end = context.Pipe()
        processes.append(context.Process(target=_child, args=(train, other_end, clock)))
        processes[-1].start()
    readings = {name: [] for name in arms}
    order = random.Random(0)
    try:
        for _ in range(WARM_UP_STEPS + steps + 1):
            for name in order.sample(list(pipes), len(pipes)):
                pipes[name].send(None)
                reading = pipes[name].recv()
                if isinstance(reading, str):
                    print(f"{name} failed: {reading.splitlines()[-1]}")
                    del pipes[name], readings[name]
                else:
                    readings[name].append(reading)
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in (parent := psutil.Process(process.pid)), *parent.children():
                    each.kill()
            process.join()
    return {name: (times[-1] - times[WARM_UP_STEPS]) / steps for name, times in readings.items()}
