"""Real processes on gloo, which stay up and run one function after another."""

import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import wait
from unittest import SkipTest

import pytest
import torch
import torch.distributed as dist

from tests.conftest import spare_drawing

SECONDS_PER_CALL = 150
LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def serve(rank, size, store, pipe):
    os.environ.update(LOOPBACK, LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    spare_drawing(pytest.MonkeyPatch())
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    linear = torch.nn.functional.linear
    while True:
        torch.nn.functional.linear = linear  # ZeRO-3 replaces it for good.
        folder, function, args, kwargs = pipe.recv()
        os.chdir(folder)
        with open(f"rank{rank}.log", "a") as log:
            for stream in sys.stdout, sys.stderr:
                os.dup2(log.fileno(), stream.fileno())
        try:
            answer = True, function(*args, **kwargs)
        except SkipTest as skip:
            answer = True, skip
        except BaseException:
            answer = False, traceback.format_exc(limit=-8)
        sys.stdout.flush()
        pipe.send(answer)


class Job:
    """Calling it runs a function on every rank in the current folder, and returns the results."""

    def __init__(self, folders, size):
        self._folders, self._size = folders, size
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        store = self._folders.mktemp("ranks") / "store"
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, self._size, store, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def __call__(self, function, *args, **kwargs):
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((os.getcwd(), function, args, kwargs))
            results = self._collect()
        except BaseException:
            self.stop()  # Another rank may be waiting in a collective.
            raise
        if isinstance(results[0], SkipTest):
            raise results[0]
        return results

    def _collect(self):
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, SECONDS_PER_CALL)
            assert ready, f"{len(waiting)} of the ranks hung"
            for pipe in ready:
                succeeded, results[pipe] = pipe.recv()
                assert succeeded, f"rank {self._pipes.index(pipe)}: {results[pipe]}"
        return [results[pipe] for pipe in self._pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []


@pytest.fixture(scope="package")
def on_both_ranks(tmp_path_factory):
    job = Job(tmp_path_factory, 2)
    yield job
    job.stop()


@pytest.fixture
def on_four_ranks(tmp_path_factory):
    job = Job(tmp_path_factory, 4)
    yield job
    job.stop()
