"""What speculation achieved, per call and in total."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

BUDGET_MAX = 255
STAGES = ("draft", "grow", "verify", "walk", "commit")

# The layout of llama_dflash_stats, which is all int64: adding rounds up is one vector sum.
Counters = npt.NDArray[np.int64]
ROUNDS, DRAFTED, ACCEPTED, STAGE_MICROSECONDS = range(4)
SAVED_MICROSECONDS = STAGE_MICROSECONDS + len(STAGES)
HISTOGRAM = SAVED_MICROSECONDS + 1


def new_counters() -> Counters:
    return np.zeros(HISTOGRAM + BUDGET_MAX + 1, np.int64)


@dataclass(frozen=True, repr=False)
class DraftStats:
    """A snapshot of a drafter's work.

    Attributes:
        rounds: Target passes, the prompt's not counted.
        drafted: Drafted tokens that the target scored.
        accepted: Drafted tokens that were kept.
        histogram: `histogram[n]` rounds kept `n` drafted tokens.
        seconds: Time per stage of a round. "walk" includes the caller's own work on each token.
        seconds_saved: An estimate, over plain decoding; negative for a loss.
    """

    rounds: int
    drafted: int
    accepted: int
    histogram: tuple[int, ...]
    seconds: Mapping[str, float]
    seconds_saved: float = 0.0

    @classmethod
    def from_counters(cls, counters: Counters) -> DraftStats:
        # The demo takes a snapshot with every token, and `np.trim_zeros` costs as much as a small model's layer.
        values = counters[: max([HISTOGRAM - 1, *counters.nonzero()[0].tolist()]) + 1].tolist()
        return cls(
            rounds=values[ROUNDS],
            drafted=values[DRAFTED],
            accepted=values[ACCEPTED],
            histogram=tuple(values[HISTOGRAM:]),
            seconds={stage: values[STAGE_MICROSECONDS + i] / 1e6 for i, stage in enumerate(STAGES)},
            seconds_saved=values[SAVED_MICROSECONDS] / 1e6,
        )

    @property
    def tokens_per_round(self) -> float:
        """Tokens gained by one target pass; plain decoding gains 1."""
        return 1 + self.accepted / self.rounds if self.rounds else 0.0

    def __repr__(self) -> str:
        stages = ", ".join(f"{stage} {1e3 * time / max(self.rounds, 1):.2f}" for stage, time in self.seconds.items())
        return (
            f"DraftStats(rounds={self.rounds}, drafted={self.drafted}, accepted={self.accepted}, "
            f"tokens_per_round={self.tokens_per_round:.2f}, histogram={self.histogram}, ms per round: {stages})"
        )


class _Snapshot:
    """A read-only property that a subclass may shadow: existing drafters are free to have a `stats` of their own."""

    def __init__(self, counters: str) -> None:
        self._counters = counters

    def __get__(self, drafter: Any, owner: type | None = None) -> DraftStats:
        return DraftStats.from_counters(getattr(drafter, self._counters, new_counters()))


class RecordsStats:
    """Gives every `LlamaDraftModel` its statistics, whether or not its `__init__` calls up.

    Attributes:
        stats: The total over all calls.
        last_stats: The latest call alone.
    """

    stats = _Snapshot("_total_counters")
    last_stats = _Snapshot("_call_counters")

    def _begin_call(self) -> None:
        self._call_counters = new_counters()
        if not hasattr(self, "_total_counters"):
            self._total_counters = new_counters()

    def _record(self, counters: Counters) -> None:
        self._call_counters = self._call_counters + counters
        self._total_counters = self._total_counters + counters
