"""The step Chat: the picked run answers the user's own messages."""

from __future__ import annotations

from nbtoolkit.widgets.base import set_visible
from nbtoolkit.widgets.chat import Chat
from nbtoolkit.widgets.workbench.run_picker import RunPicker
from nbtoolkit.widgets.workbench.session import WorkbenchSession
from nbtoolkit.widgets.workbench.step import DONE, TO_DO, StepStatus, WorkbenchStep


class ChatStep(WorkbenchStep):
    """Opens a chat with the picked run."""

    title = "Chat"

    def __init__(self, session: WorkbenchSession, run_picker: RunPicker) -> None:
        super().__init__()
        self._session = session
        self._run_picker = run_picker
        self.add_button("Open the chat", self._open_chat, style="primary")
        self.lay_out(run_picker)

    def status(self) -> StepStatus:
        run = self._run_picker.run
        if run is None:
            return StepStatus(TO_DO, "After training, try the model on your own messages")
        if self.result:
            return StepStatus(DONE, f"Open, with {self._run_picker.describe(run)}")
        return StepStatus(TO_DO, f"Try {self._run_picker.describe(run)} on your own messages")

    def inputs(self) -> object:
        # An open chat closes when its model is unloaded or replaced. The id does not keep that model alive.
        picker = self._run_picker
        run = picker.run
        model = self._session.loaded_model(run) if self.result and run else None
        return picker.run_version, self._session.is_training, id(model)

    def draw(self) -> None:
        run = self._run_picker.run
        set_visible(self.buttons["Open the chat"], self.result is None)
        if self.result and run:
            self.result.set_title(f"Chat with {self._run_picker.describe(run)}")

    def _open_chat(self) -> None:
        run = self._run_picker.require_run()
        self.set_result(Chat(self._run_picker.load(run, self.progress)))
