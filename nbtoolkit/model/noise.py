"""Keeping the libraries' routine chatter out of the cells, without hiding real warnings."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from nbtoolkit.events import Listener, Progress


class _Once(logging.Filter):
    seen = False

    def filter(self, record: logging.LogRecord) -> bool:
        if "inputs will be cast" not in str(record.msg):
            return True
        first, self.seen = not self.seen, True
        return first


_once = _Once()


@contextlib.contextmanager
def int8_notice_once() -> Iterator[None]:
    """bitsandbytes logs the same line for each int8 layer and token."""
    logger = logging.getLogger("bitsandbytes.autograd._functions")
    logger.addFilter(_once)
    try:
        yield
    finally:
        logger.removeFilter(_once)


@contextlib.contextmanager
def bars_as_events(progress: Listener) -> Iterator[None]:
    """Report transformers' own bars to the listener. The Hub's download bars are left as they are."""
    from tqdm import tqdm
    from transformers.utils import logging as transformers_logging

    class Bar(tqdm):
        monitor_interval = 0

        def display(self, *args: Any, **kwargs: Any) -> None:
            progress(Progress(self.desc or "Loading", self.n, self.total))

    def hook(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bar:
        return Bar(*args, **kwargs | {"leave": False, "disable": False})

    previous = transformers_logging.set_tqdm_hook(hook)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)
