"""Lets one rank stop taking part in our collectives, at any moment, without hanging the others.

A rank that has given up cannot know when the others will next wait for it, and a collective of
its own would be taken for one of the training's. So the ranks meet in the process group's store
before each collective of ours, and there it can leave word for the next meeting.
"""

from time import sleep
from typing import Any
from uuid import uuid4

import torch.distributed as dist

from lightning_nndebug.backends.private import default_group, store_of_group
from lightning_nndebug.errors import RankLeft

_ALL_HERE = b"all here"
# A store in a file waits in naps of 10 ms, and the others are seldom that far behind.
_PAUSES = tuple(0.00005 * 2**doubling for doubling in range(8))


def is_shared(world_size: int) -> bool:
    return world_size > 1 and dist.is_available() and dist.is_initialized()


def agree_to_begin(failure: str | None, group: Any = None) -> str:
    """A name for this fit that all ranks share. A collective.

    Args:
        failure: Why this rank cannot begin, if so.

    Raises:
        RankLeft: If another one cannot.
    """
    answers: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(answers, (failure, uuid4().hex), group)
    for rank, (theirs, _) in enumerate(answers):
        if theirs is not None and failure is None:
            raise RankLeft(f"on rank {rank}, {theirs}")
    return answers[0][1]


class RollCall:
    """The meetings of one fit. All ranks are always headed for the same one."""

    def __init__(self, name: str, group: Any) -> None:
        self._store: Any = store_of_group(group or default_group())
        self._name = name
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        self._held = 0
        self._absence: str | None = None

    def _keys(self, meeting: int) -> tuple[str, str]:
        prefix = f"nndebug/{self._name}/{meeting}"
        return f"{prefix}/present", f"{prefix}/outcome"

    def meet(self) -> None:
        """Wait for all ranks.

        Raises:
            RankLeft: If one will not come, to this meeting or to any other.
        """
        if self._absence is None:
            outcome = self._attend()
            if outcome == _ALL_HERE:
                self._held += 1
                return
            self._absence = outcome.decode()
        raise RankLeft(self._absence)

    def _attend(self) -> bytes:
        store, (present, outcome) = self._store, self._keys(self._held)
        if store.add(present, 1) == self._size:
            result = store.compare_set(outcome, "", _ALL_HERE)
            for key in self._keys(self._held - 1) if self._held else ():
                store.delete_key(key)
            return result
        for pause in _PAUSES:
            if store.check([outcome]):
                break
            sleep(pause)
        return store.get(outcome)

    def leave(self, reason: str) -> None:
        """Call off the next meeting. Does not wait."""
        if self._absence is None:
            self._absence = f"on rank {self._rank}, {reason}"
            self._store.compare_set(self._keys(self._held)[1], "", self._absence)
