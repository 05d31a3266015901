"""Showing an interrupt in a notebook as a plain line, and not as a red error."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from nbtoolkit.common import kernel, markup


@contextlib.contextmanager
def calm_interrupt() -> Iterator[None]:
    """If an interrupt leaves this block and then ends its cell, have the notebook show the message as a plain line.

    The interrupt is raised as ever, so a program can catch it, and Run All ends at that cell.
    """
    try:
        yield
    except KeyboardInterrupt:
        if kernel.in_notebook() and threading.current_thread() is threading.main_thread():
            _handle_for_this_cell()
        raise


def _handle_for_this_cell() -> None:
    """Be IPython's handler of interrupts until the cell ends, and then put back the one that it had."""
    shell = kernel.shell()
    if _Interrupt in shell.custom_exceptions:
        return
    earlier = (shell.custom_exceptions, shell.CustomTB)

    def restore(*result: object) -> None:
        shell.events.unregister("post_run_cell", restore)
        shell.custom_exceptions, shell.CustomTB = earlier

    shell.set_custom_exc((KeyboardInterrupt, _Interrupt), _show)
    shell.events.register("post_run_cell", restore)


class _Interrupt(KeyboardInterrupt):
    """Never raised. Among IPython's custom exceptions, it marks the handler as ours."""


def _show(shell: object, kind: type, interrupt: BaseException, traceback: object, tb_offset: object = None) -> None:
    message = str(interrupt) or "Interrupted."
    kernel.shell().display_pub.publish({"text/html": markup.notice("info", message), "text/plain": message})
