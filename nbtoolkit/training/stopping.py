"""Turning a kernel interrupt or SIGTERM into a request that training answers at a safe point."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def signals_handled(numbers: Iterable[signal.Signals], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Python runs handlers in the main thread only, so elsewhere this does nothing."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if (previous := signal.getsignal(number)) is not None:
                    stack.callback(signal.signal, number, previous)
                    signal.signal(number, handler)
        yield


class Stop:
    """The first request is answered between micro-batches. A second signal also breaks into a micro-batch."""

    def __init__(self) -> None:
        self.wanted = self.signalled = False
        self._may_break_in = False

    def request(self) -> None:
        self.wanted = True

    def check(self) -> None:
        if self.wanted:
            raise KeyboardInterrupt

    def on_signals(self) -> contextlib.AbstractContextManager[None]:
        return signals_handled((signal.SIGINT, signal.SIGTERM), self._on_signal)

    @contextlib.contextmanager
    def droppable(self) -> Iterator[None]:
        """Work in this block may be thrown away."""
        self._may_break_in = True
        try:
            yield
        finally:
            self._may_break_in = False

    def _on_signal(self, number: int, frame: Any) -> None:
        again, self.signalled, self.wanted = self.signalled, True, True
        if again and self._may_break_in:
            raise KeyboardInterrupt
