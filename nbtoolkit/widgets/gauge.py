"""`MemoryGauge`: a live bar of one device's memory, and the thread that refreshes it."""

from __future__ import annotations

import contextlib
import math
import numbers
import threading
import time
from typing import NamedTuple

import ipywidgets
import traitlets

from nbtoolkit import hardware
from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.common.names import DeviceLike
from nbtoolkit.common.units import format_bytes
from nbtoolkit.hardware import Device, MemoryReading
from nbtoolkit.widgets.base import batched_updates, threads_can_draw
from nbtoolkit.widgets.pickers import DevicePanel, DevicePicker, MachineLike

# A kernel is not told when a cell's output is cleared, so the oldest gauges are paused to keep the cost bounded.
_MOST_LIVE = 16


class MemoryGauge(DevicePanel):
    """A bar of a device's memory: this process's share, other use, the peak and the capacity.

    It refreshes itself until `stop()` or `close()`. `reading` holds the latest figures, and `predicted_peak` takes a
    number of bytes to mark on the bar.

    device: an id such as "cuda:0", a `torch.device`, or a DevicePicker to follow.
    machine: another computer than this one, whose snapshot is shown: a Machine, its file, or a name.
    interval: the seconds between readings.

    >>> gauge = nbt.MemoryGauge(device="cpu")
    >>> gauge.reading.peak
    >>> gauge.close()
    """

    predicted_peak = traitlets.Any(None)
    pause_remark = "readings paused"
    """What the title says after `stop()`."""
    _text = "Memory"

    def __init__(
        self, *, device: DeviceLike | DevicePicker = "auto", machine: MachineLike = None, interval: float = 1.0
    ) -> None:
        if not (isinstance(interval, numbers.Real) and 0 < interval < math.inf):
            raise ToolkitError(f"The gauge's interval is {interval!r}, but must be a number of seconds above 0.")
        super().__init__(device, machine)
        self.interval: float = interval
        self.reading: MemoryReading | None = None
        self.bar: ipywidgets.HTML = ipywidgets.HTML()
        self._text = "Memory: no reading"
        self._is_running: bool = True
        # The ticker's thread, a training step and a click may all refresh at once.
        self._drawing: threading.RLock = threading.RLock()
        has_probed_here = machine is None and not self._picker
        self._is_local: bool = has_probed_here or self._machine_is_this_computer()
        self.observe(self._on_machine, "machine")
        self.observe(lambda change: self.refresh(), ["device", "predicted_peak"])
        self.show(self.bar)
        self.start()

    def start(self) -> None:
        """Refresh every `interval` seconds. A new gauge does that already."""
        self._is_running = True
        self._schedule()

    def stop(self) -> None:
        """Pause at the present figures. `refresh()` still works."""
        self._is_running = False
        self._schedule()

    def refresh(self) -> None:
        """Take a reading now. A failure appears under the bar and is never raised, so training can call this."""
        with self._drawing:
            try:
                self._read_and_draw()
                self.report("")
            except Exception as error:
                self.report(f"No reading of {self.device}: " + message_of(error))

    def close(self) -> None:
        if self in _ticker:
            _ticker.discard(self)
        super().close()

    def summary(self) -> str:
        return self._text

    @traitlets.validate("predicted_peak")
    def _check_prediction(self, proposal: traitlets.Bunch) -> int | None:
        size = proposal.value
        if size is None:
            return None
        if not (isinstance(size, numbers.Real) and 0 <= float(size) < math.inf):
            raise ToolkitError(f"predicted_peak is {size!r}, but must be a number of bytes, or None.")
        return int(float(size))

    def _machine_is_this_computer(self) -> bool:
        return bool(self.machine.same_hardware(hardware.probe(trials=False)))

    def _on_machine(self, change: object) -> None:
        self._is_local = self._machine_is_this_computer()
        self._schedule()

    def _schedule(self) -> None:
        """Join the ticker or leave it, and take a reading."""
        is_open = self.comm is not None
        if self._is_running and self._is_local and is_open and threads_can_draw():
            _ticker.add(self)
        else:
            _ticker.discard(self)
        self.refresh()

    def _read_and_draw(self) -> None:
        device = self._resolved_device()
        reading = hardware.read_memory(device.id) if self._is_local else _snapshot_reading(device)
        kind = "RAM" if device.id == "cpu" else "GPU memory"
        title = f"{kind} on {device.id} · {device.name}{self._title_remark()}"
        legend = _legend(reading, self.predicted_peak)
        self.reading = reading
        self._text = f"{title}: {', '.join(entry.text for entry in legend)}"
        self.bar.value = markup.tag(
            "div",
            title,
            _bar_html(reading, self.predicted_peak),
            _legend_html(legend),
            style="line-height:1.5;font-variant-numeric:tabular-nums",
        )

    def _resolved_device(self) -> Device:
        device_id = self.device
        if device_id in ("auto", "cuda", "xpu"):
            device_id = hardware.choose_device(self.machine, device_id).value
        return self.machine.device(device_id)

    def _title_remark(self) -> str:
        """Why the figures are not live, if they are not."""
        if not self._is_local:
            return f" (a snapshot of {self.machine.label}, not this computer)"
        if self in _ticker:
            return ""
        return " (last reading)" if self._is_running else f" ({self.pause_remark})"


class _Ticker:
    """The one thread that refreshes every live gauge. It ends when none is left."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        # When each gauge is refreshed next. The oldest gauge comes first.
        self._due: dict[MemoryGauge, float] = {}
        self._thread: threading.Thread | None = None

    def __contains__(self, gauge: MemoryGauge) -> bool:
        return gauge in self._due

    def add(self, gauge: MemoryGauge) -> None:
        with self._changed:
            self._due.setdefault(gauge, time.monotonic() + gauge.interval)
            surplus = list(self._due)[:-_MOST_LIVE]
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="nbtoolkit-gauge", daemon=True)
                self._thread.start()
            self._changed.notify()
        for old_gauge in surplus:
            old_gauge.stop()

    def discard(self, gauge: MemoryGauge) -> None:
        """Stop refreshing a gauge. After the last one, wait for the thread to end."""
        with self._changed:
            was_live = self._due.pop(gauge, None) is not None
            ending_thread = self._thread if was_live and not self._due else None
            self._changed.notify()
        if ending_thread and ending_thread is not threading.current_thread():
            ending_thread.join(timeout=2)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._due:
                    self._thread = None
                    return
                gauge = min(self._due, key=self._due.__getitem__)
                now = time.monotonic()
                if self._due[gauge] > now:
                    self._changed.wait(self._due[gauge] - now)
                    continue
                self._due[gauge] = now + gauge.interval
            # Some kernels refuse an update from a thread. A saved tick would mark the notebook as changed each second.
            with contextlib.suppress(Exception), batched_updates(save=False):
                gauge.refresh()


_ticker = _Ticker()


class _LegendEntry(NamedTuple):
    text: str
    symbol: str = ""
    colour: str = "inherit"


def _snapshot_reading(device: Device) -> MemoryReading:
    """The memory of another computer's device, as it was when that was probed."""
    other_use = max(device.total_bytes - device.free_bytes - device.own_bytes, 0)
    return MemoryReading(device.own_bytes, other_use, device.own_bytes, device.total_bytes)


def _legend(reading: MemoryReading, predicted_peak: int | None) -> list[_LegendEntry]:
    entries = [
        _LegendEntry(f"this process {format_bytes(reading.process)}", "■ ", markup.BLUE),
        _LegendEntry(f"other use {format_bytes(reading.other)}", "▨ ", markup.GREY),
        _LegendEntry(f"peak {format_bytes(reading.peak)}", "┃ ", markup.AMBER),
    ]
    if predicted_peak is not None:
        text = f"predicted peak {format_bytes(predicted_peak)}"
        if predicted_peak > reading.capacity - reading.other:
            text += " (does not fit)"
        entries.append(_LegendEntry(text, "┋ ", markup.PURPLE))
    entries.append(_LegendEntry(f"capacity {format_bytes(reading.capacity)}"))
    if reading.utilisation is not None:
        entries.append(_LegendEntry(f"utilisation {reading.utilisation}%"))
    if reading.temperature is not None:
        entries.append(_LegendEntry(f"{reading.temperature} °C"))
    return entries


def _legend_html(legend: list[_LegendEntry]) -> markup.Html:
    spans = []
    for entry in legend:
        symbol = markup.tag("span", entry.symbol, style=f"color:{entry.colour}")
        spans.append(markup.tag("span", symbol, entry.text, style="white-space:nowrap"))
    return markup.tag("div", *spans, style="display:flex;flex-wrap:wrap;gap:0 14px;font-size:.92em")


def _bar_html(reading: MemoryReading, predicted_peak: int | None) -> markup.Html:
    """Draw the bar. This process grows from the left and other use from the right, so the gap is what is free."""

    def percent(size: int) -> str:
        return f"{min(100 * size / max(reading.capacity, 1), 100):.1f}%"

    def marker(size: int, line: str) -> str:
        return f"left:calc({percent(size)} - 2px);margin:-3px 0;border-left:3px {line}"

    hatching = f"repeating-linear-gradient(135deg,{markup.GREY} 0 3px,transparent 3px 6px)"
    styles = [
        f"left:0;width:{percent(reading.process)};background:{markup.BLUE}",
        f"right:0;width:{percent(reading.other)};background:{hatching}",
        marker(reading.peak, f"solid {markup.AMBER}"),
    ]
    if predicted_peak is not None:
        styles.append(marker(predicted_peak, f"dotted {markup.PURPLE}"))
    pieces = [markup.tag("div", style=f"position:absolute;top:0;bottom:0;{style}") for style in styles]
    track = f"position:relative;height:16px;margin:5px 0;background:{markup.SHADE};border:{markup.RULE}"
    return markup.tag("div", *pieces, style=track)
