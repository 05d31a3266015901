"""How the toolkit feels in a real kernel: import, first panel, a change of setting, an idle gauge, the dashboard."""

from __future__ import annotations

import tempfile
import time
from typing import Any

from jupyter_client.manager import start_new_kernel

CELLS = [
    "import time; began = time.perf_counter(); import nbtoolkit as nbt\n"
    "print(f'import: {time.perf_counter() - began:.3f} s')",
    "panel = nbt.ControlPanel(); panel",
    "panel.data, times = nbt.load_data(nbt.sample_path('tickets_train')), []\n"
    "for rank in ('8', '32', '4', '64', '16'):\n"
    "    began = time.perf_counter(); panel.settings['lora_rank'].value = rank\n"
    "    times.append(time.perf_counter() - began)\n"
    "print(f'change of a setting: median {sorted(times)[2]:.3f} s, slowest {max(times):.3f} s')",
    "began = time.process_time(); time.sleep(10)\n"
    "print(f'idle gauge: {(time.process_time() - began) / 10:.2%} of a core')",
    "from nbtoolkit.widgets.dashboard import Dashboard\n"
    "dashboard, spent = Dashboard(), []; display(dashboard)\n"
    "def listen(event):\n"
    "    began = time.perf_counter(); dashboard(event); spent.append(time.perf_counter() - began)\n"
    "model = nbt.load(panel.value.replace(max_steps=40, batch_size=2))\n"
    "run = nbt.train(model, nbt.sample_path('tickets_train'), progress=listen)\n"
    "print(f'dashboard: {sum(spent) / run.train_seconds:.2%} of {run.train_seconds:.0f} s of training')",
]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        manager, client = start_new_kernel(cwd=scratch)
        try:
            for cell in CELLS:
                began = time.perf_counter()

                def show(message: Any, began: float = began) -> None:
                    if message["msg_type"] == "execute_result":
                        print(f"panel shown after: {time.perf_counter() - began:.2f} s")
                    elif message["msg_type"] == "stream":
                        print(message["content"]["text"], end="")

                reply = client.execute_interactive(cell, output_hook=show)["content"]
                assert reply["status"] == "ok", "\n".join(reply["traceback"])
        finally:
            manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    main()
