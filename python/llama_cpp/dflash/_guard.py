"""Keeps a model open while native code uses it, though a callback, a signal handler or a thread closes it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


class Guard:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._is_busy = False
        self._deferred: Callable[[], object] | None = None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            if self._is_busy:
                return function(*args, **kwargs)
            try:
                self._is_busy = True
                return function(*args, **kwargs)
            finally:
                self._is_busy = False
                deferred, self._deferred = self._deferred, None
                if deferred:
                    deferred()

    def when_idle(self, action: Callable[[], object]) -> None:
        """Wait for another thread's step. From inside a step, leave `action` for its end."""
        with self.lock:
            if self._is_busy:
                self._deferred = action
            else:
                action()


def guarded(method: Method) -> Method:
    """Make a method one step of its object's `_guard`."""

    @functools.wraps(method)
    def step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._guard.run(method, self, *args, **kwargs)

    return cast(Method, step)
