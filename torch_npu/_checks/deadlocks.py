"""Finds ranks that wait for each other.

A rank is at a standstill when its host waits, and all its work is held up by calls. It then says so in the default
group's store. A set of such ranks, each of whose calls awaits one that another of them has not started, never moves.
"""

import contextlib
import itertools
import json
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from torch_npu import _C
from torch_npu._checks.findings import Line

_State = dict[str, Any]

_SECONDS_BETWEEN_LOOKS = 0.25, 2.0  # at first, and in a long wait
_SECONDS_FOR_DAEMONS = 5  # they are nearly always monitors, but one might be about to communicate
_LOOKS_FOR_PEERS = 3  # so that they find it too, before this rank breaks the connections

_beats = itertools.count(time.time_ns())


def _key_of(rank: int) -> str:
    return f"torch_npu/standstill/{rank}"


def _blockers(call: dict[str, Any], states: dict[int, _State]) -> list[int]:
    """The ranks at a standstill that have not started the matching call."""
    started = {peer: states[peer]["started"] for peer in call["peers"] if peer in states}
    return [
        peer
        for peer, counts in started.items()
        if call["group"] in counts and counts.get(call["matching_lane"], 0) < call["number"]
    ]


def deadlocked(states: dict[int, _State]) -> dict[int, _State]:
    while True:
        held = {rank: state for rank, state in states.items() if all(_blockers(c, states) for c in state["calls"])}
        if len(held) == len(states):
            return held
        states = held


def _describe(states: dict[int, _State]) -> str:
    lines = ["Deadlock: these ranks wait for each other."]
    for rank, state in sorted(states.items()):
        for call in state["calls"]:
            awaited = ", ".join(f"rank {peer}" for peer in _blockers(call, states))
            lines.append(f"  rank {rank} is in {call['text']}, and waits for {awaited}")
            lines += [f"    at {Line(*call['line'])}"] if call["line"] else []
    lines.append(
        "  Fix: Make the calls in an order that every rank can follow: one side sends first and the other receives "
        "first, or both use batch_isend_irecv. Collectives on different groups need one order too."
    )
    return "\n".join(lines)


def _patience() -> float:
    """How long the process's other threads are given to make the missing call."""
    waiting = {threading.current_thread()}
    if torch._C._current_graph_task_id() != -1:
        waiting.add(threading.main_thread())
    others = [each for each in threading.enumerate() if each not in waiting and each.is_alive()]
    others = [each for each in others if not isinstance(each, threading._DummyThread)]
    if not others:
        return 0
    return _SECONDS_FOR_DAEMONS if all(each.daemon for each in others) else float("inf")


class _Standstill:
    def __init__(self, state: _State) -> None:
        self.state = state
        self._began = self._looked = time.monotonic()
        self._first_beats: dict[int, int | None] = {}

    def look(self) -> str | None:
        """Return the deadlock in words, if there is one."""
        now = time.monotonic()
        shortest, longest = _SECONDS_BETWEEN_LOOKS
        if now - self._looked < min(max((now - self._began) / 10, shortest), longest):
            return None
        self._looked = now
        if now - self._began < _patience():
            return None
        store, rank, verdict = dist.distributed_c10d._get_default_store(), dist.get_rank(), None
        with contextlib.suppress(dist.DistError):  # the store's rank has ended, and the calls will soon say so
            self._publish(store, rank)
            if rank in (held := deadlocked(self._read_states(store, rank))):
                verdict = _describe(held)
                for _ in range(_LOOKS_FOR_PEERS):
                    time.sleep(shortest)
                    self._publish(store, rank)
                    if (later := deadlocked(self._read_states(store, rank))).keys() > held.keys():
                        verdict = _describe(held := later)  # with the ranks that were slower to say so
        return verdict

    def _publish(self, store: dist.Store, rank: int) -> None:
        store.set(_key_of(rank), json.dumps(self.state | {"beat": next(_beats)}))

    def _read_states(self, store: dist.Store, rank: int) -> dict[int, _State]:
        """Of the ranks that this one waits for, however indirectly. A state counts once it has been written anew."""
        states, seen, pending = {rank: self.state}, {rank}, [self.state]
        while pending:
            for peer in {peer for call in pending.pop()["calls"] for peer in call["peers"]} - seen:
                seen.add(peer)
                key = _key_of(peer)
                state = json.loads(store.get(key)) if store.check([key]) else {"beat": None}
                if self._first_beats.setdefault(peer, state["beat"]) != state["beat"]:
                    states[peer] = state
                if state["beat"] is not None:
                    pending.append(state)
        return states


_latest: list[_Standstill] = []


def look(state: _State) -> None:
    """Called by the extension, again and again while this rank is at a standstill under a check."""
    if not dist.is_initialized():
        return
    if not _latest or _latest[0].state != state:
        _latest[:] = [_Standstill(state)]
    elif verdict := _latest[0].look():
        _C.close_hccl_groups("the ranks were in a deadlock.")
        raise dist.DistBackendError(verdict)
