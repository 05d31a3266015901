"""Pickers for the device, the dtype and the quantization. They show the answers of the rules that `Setup` applies."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

import ipywidgets
import traitlets

from nbtoolkit import hardware
from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError, not_one_of
from nbtoolkit.common.files import PathLike
from nbtoolkit.common.messages import message_of
from nbtoolkit.common.names import DTYPES, QUANTIZATIONS, DeviceLike, DtypeLike, as_name
from nbtoolkit.common.units import format_bytes
from nbtoolkit.hardware import Device, Machine
from nbtoolkit.widgets.base import Panel, indented, labelled, threads_can_draw
from nbtoolkit.widgets.wording import PICKER_LABELS, for_widgets

MachineLike = Machine | PathLike | None
"""A Machine, its file, or a name such as "colab-t4". None is this computer."""

_QUANTIZATION_SIZES = {"none": "full size", "nf4": "4 bits (QLoRA)", "fp4": "4 bits", "int8": "8 bits"}
_SUPPORT_REMARKS = {"native": "", "emulated": " · slow on this device", "unavailable": " · unavailable"}


class MachinePanel(Panel):
    """A panel about one machine, which can be replaced while the panel is on show."""

    machine = traitlets.TraitType()  # traitlets.Any would let None past the validator.

    def __init__(self, machine: MachineLike) -> None:
        super().__init__()
        self.machine = hardware.probe(trials=False) if machine is None else machine

    @traitlets.validate("machine")
    def _check_machine(self, proposal: traitlets.Bunch) -> Machine:
        return hardware.named_machine(proposal.value)


class DevicePanel(MachinePanel):
    """A panel about one device. Given a DevicePicker, it follows that picker's device and machine."""

    device = traitlets.TraitType("auto")
    _picker: DevicePicker | None = None

    def __init__(self, device: DeviceLike | DevicePicker, machine: MachineLike) -> None:
        if not isinstance(device, DevicePicker):
            super().__init__(machine)
            self.device = device
            return
        picker = device
        super().__init__(picker.machine if machine is None else machine)
        self._picker = picker
        self.device = picker.value
        picker.observe(self._follow_picker, ["value", "machine"])

    def close(self) -> None:
        if self._picker:
            self._picker.unobserve(self._follow_picker, ["value", "machine"])
            self._picker = None
        super().close()

    @traitlets.validate("device")
    def _check_device(self, proposal: traitlets.Bunch) -> str:
        device = as_name(proposal.value)
        is_from_picker = self._picker is not None and device == self._picker.value
        if device != "auto" and not is_from_picker:
            self.machine.device(device)  # It raises if the machine has no such device.
        return device

    def _follow_picker(self, change: traitlets.Bunch) -> None:
        if change.name == "value":
            self.device = change.new
        else:
            self.machine = change.new


class _Explanation(NamedTuple):
    """What a picker says under its dropdown."""

    text: str
    is_warning: bool = False


class _Picker(MachinePanel):
    """A dropdown with an explanation under it. Clicks and assignments both go through the `value` trait."""

    value = traitlets.TraitType("auto")
    _label = ""

    def summary(self) -> str:
        return f"{self._label}: {self.dropdown.label}" if hasattr(self, "dropdown") else self._label

    def _options(self) -> dict[str, str]:
        """Each value with its text in the list."""
        raise NotImplementedError

    def _explain(self, value: str) -> _Explanation:
        """Say what a value means on this machine, or raise a ToolkitError if it cannot be used."""
        raise NotImplementedError

    def _normalised(self, value: str) -> str:
        """The value as the dropdown lists it."""
        return value

    def _build(self, value: object, *, run_trials: bool) -> None:
        """Make the dropdown. With `run_trials`, also find out what the devices can really do."""
        self.dropdown = labelled(ipywidgets.Dropdown, self._label)
        self.reason = ipywidgets.HTML()
        self._is_drawing = False
        self.value = value
        self._draw()
        self.observe(self._draw, ["value", "machine", "device", "model_type"])
        self.dropdown.observe(self._on_click, "value")
        self.show(self.dropdown, self.reason)
        if run_trials and any(not device.trials for device in self.machine.devices):
            self._start_trials()

    def _start_trials(self) -> None:
        """Probe the machine with its trials, which take seconds. A thread lets the picker appear first."""
        untried_machine = self.machine

        def run_trials() -> None:
            tried_machine = hardware.probe()
            if self.machine is untried_machine:
                self.machine = tried_machine

        if threads_can_draw():
            threading.Thread(target=run_trials, name="nbtoolkit-trials", daemon=True).start()
        else:
            run_trials()

    @traitlets.validate("value")
    def _check_value(self, proposal: traitlets.Bunch) -> str:
        value = as_name(proposal.value)
        if not isinstance(value, str):
            raise not_one_of(self._label.lower(), value, self._options())
        if value != "auto":
            self._explain(value)
        return self._normalised(value)

    def _on_click(self, change: traitlets.Bunch) -> None:
        if self._is_drawing:
            return
        try:
            self.value = change.new
        except ToolkitError as error:
            # A core dropdown cannot grey an entry out, so it springs back.
            self._draw()
            self.report(message_of(error))

    def _draw(self, change: object = None) -> None:
        """Fill the dropdown. A value that has become impossible is kept and marked, as `plan` would refuse it."""
        options = {"auto": "auto"}
        reason = ""
        problem = ""
        try:
            options = self._options()
            explanation = self._explain(self.value)
            text = for_widgets(explanation.text)
            reason = markup.notice("warning", text) if explanation.is_warning else markup.muted(markup.prose(text))
        except ToolkitError as error:
            problem = message_of(error)
        options.setdefault(self.value, f"{self.value}: unavailable")

        self._is_drawing = True
        try:
            self.dropdown.options = tuple((text, value) for value, text in options.items())
            self.dropdown.value = self.value
        finally:
            self._is_drawing = False
        self.reason.value = indented(reason)
        self.report(problem)


class DevicePicker(_Picker):
    """A dropdown of the machine's devices. `value` is "auto" or an id such as "cuda:1".

    machine: another computer than this one: a Machine, its file, or a name such as "colab-t4".
    value: the device to start with, by its id or as a `torch.device`.

    >>> nbt.DevicePicker(machine="colab-t4").chosen
    """

    _label = PICKER_LABELS["device"]

    def __init__(self, *, machine: MachineLike = None, value: DeviceLike = "auto") -> None:
        super().__init__(machine)
        self._build(value, run_trials=machine is None)

    @property
    def chosen(self) -> str:
        """The id that `value` stands for, which is never "auto"."""
        return hardware.choose_device(self.machine, self.value).value

    def _options(self) -> dict[str, str]:
        machine = self.machine
        best = machine.device(hardware.choose_device(machine, "auto").value)
        options = {"auto": f"auto → {best.id} ({best.name})"}
        for device in (*machine.devices, machine.device("cpu")):
            options[device.id] = self._option_text(device)
        return options

    def _option_text(self, device: Device) -> str:
        backend = self.machine.backend(device.id)
        if device.integrated:
            backend += ", integrated"
        parts = [device.id, device.name, backend, f"{format_bytes(device.free_bytes)} free"]
        if hardware.why_unusable(self.machine, device):
            parts.append("unusable")
        return " · ".join(parts)

    def _explain(self, value: str) -> _Explanation:
        machine = self.machine
        has_idle_gpu = (machine.devices or machine.system_gpus) and not hardware.usable_devices(machine)
        if value == "auto" and has_idle_gpu and (warning := hardware.cpu_fallback_warning(machine)):
            return _Explanation(warning, is_warning=True)
        reason = for_widgets(hardware.choose_device(self.machine, value).reason)
        return _Explanation(reason.removeprefix("As asked: "))

    def _normalised(self, value: str) -> str:
        return value if value == "auto" else hardware.choose_device(self.machine, value).value


class _Selector(_Picker, DevicePanel):
    """A picker whose choices depend on the device."""

    def _device_id(self) -> str:
        return hardware.choose_device(self.machine, self.device).value


class DtypeSelector(_Selector):
    """A dropdown of the dtypes, each marked native, emulated or unavailable on the device.

    `value` is the pick, which may be "auto", and `chosen` the dtype that it stands for. Never give `value` to
    `from_pretrained`: there "auto" means the dtype of the model's files. A SetupPanel has the arguments for that.

    device: an id such as "cuda:0", or a DevicePicker to follow.
    machine: another computer than this one: a Machine, its file, or a name such as "colab-t4".
    value: the dtype to start with, by its name or as a `torch.dtype`.
    model_type: that of the model's config. "auto" avoids fp16 for the families that overflow it.

    >>> nbt.DtypeSelector(device=nbt.DevicePicker(machine="colab-t4")).chosen
    """

    model_type = traitlets.Unicode(None, allow_none=True)
    _can_guard = True
    """Whether the pipeline trains, which keeps fp16 from overflowing in models that do. Stock code cannot."""
    _label = PICKER_LABELS["dtype"]

    def __init__(
        self,
        *,
        device: DeviceLike | DevicePicker = "auto",
        machine: MachineLike = None,
        value: DtypeLike = "auto",
        model_type: str | None = None,
    ) -> None:
        super().__init__(device, machine)
        self.model_type = model_type
        self._build(value, run_trials=machine is None and not self._picker)

    @property
    def chosen(self) -> str:
        """The name of the dtype that `value` stands for, which is never "auto"."""
        return self._choose(self.value).value

    def _choose(self, value: str) -> hardware.Choice:
        device = self._device_id()
        return hardware.choose_dtype(self.machine, device, value, model_type=self.model_type, can_guard=self._can_guard)

    def _support(self, dtype: str) -> hardware.Support:
        return hardware.dtype_support(self.machine, self._device_id(), dtype)

    def _options(self) -> dict[str, str]:
        options = {"auto": f"auto → {self._choose('auto').value}"}
        for dtype in DTYPES:
            options[dtype] = f"{dtype} · {self._support(dtype).level}"
        return options

    def _explain(self, value: str) -> _Explanation:
        choice = self._choose(value)
        support = self._support(choice.value)
        reason = for_widgets(choice.reason).removeprefix("As asked. ")
        # A reason that says more than the device's support holds a warning about the model.
        is_sound = support.level == "native" and reason == for_widgets(support.reason)
        return _Explanation(reason, is_warning=value != "auto" and not is_sound)


class QuantizationSelector(_Selector):
    """A dropdown of the ways to store the frozen weights on the device.

    `value` is the pick, which may be "auto", and `chosen` the method that it stands for.

    device: an id such as "cuda:0", or a DevicePicker to follow.
    machine: another computer than this one: a Machine, its file, or a name such as "colab-t4".
    value: the quantization to start with.

    >>> nbt.QuantizationSelector(machine="colab-t4").available
    """

    resolve_auto: Callable[[], str] | None = None
    """Gives what "auto" stands for. A control panel sets it, since that depends on its plan."""
    _label = PICKER_LABELS["quantization"]

    def __init__(
        self, *, device: DeviceLike | DevicePicker = "auto", machine: MachineLike = None, value: str = "auto"
    ) -> None:
        super().__init__(device, machine)
        self._build(value, run_trials=machine is None and not self._picker)

    @property
    def chosen(self) -> str:
        """The method that `value` stands for. "auto" is that of a control panel's plan, and "none" without a model."""
        if self.value == "auto" and self.resolve_auto:
            return self.resolve_auto()
        return hardware.choose_quantization(self.machine, self._device_id(), self.value).value

    @property
    def available(self) -> list[str]:
        """The methods that work on the device."""
        return [method for method in QUANTIZATIONS if self._support(method).level != "unavailable"]

    def _can_quantize(self) -> bool:
        return len(self.available) > 1  # "none" is always available.

    def _support(self, method: str) -> hardware.Support:
        return hardware.quantization_support(self.machine, self._device_id(), method)

    def _options(self) -> dict[str, str]:
        options = {"auto": "auto → nf4, only if memory is short" if self._can_quantize() else "auto → none"}
        for method in QUANTIZATIONS:
            remark = _SUPPORT_REMARKS[self._support(method).level]
            options[method] = f"{method} · {_QUANTIZATION_SIZES[method]}{remark}"
        return options

    def _explain(self, value: str) -> _Explanation:
        if value == "auto" and self._can_quantize():
            return _Explanation("Quantizing saves memory but is slower, so it is used only if needed to fit.")
        if value == "auto":
            return _Explanation(self._support("nf4").reason + " `nbtoolkit doctor` prints the fix.", is_warning=True)
        if value not in QUANTIZATIONS:
            raise not_one_of("quantization", value, ("auto", *QUANTIZATIONS))
        support = self._support(value)
        if support.level == "unavailable":
            choices = ", ".join(self.available)
            raise ToolkitError(f"{value} is unavailable. " + support.reason + f" Choose from: auto, {choices}.")
        return _Explanation(support.reason)
