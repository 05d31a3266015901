"""The SFTTrainer subclass. Everything that touches trl's and the Trainer's internals is in this file.

trl runs the loop, the optimiser, the schedule and the trackers. One dataloader batch is one optimiser step, and its
gradient comes from the caller. The Trainer is told that it runs on a CPU without mixed precision, so that it moves,
wraps and casts nothing: otherwise it takes cuda:0 whichever device was picked, wraps several GPUs in DataParallel or
DDP, and casts QLoRA adapters to bf16. Autocast, the loss scale and the sum over ranks belong to the step.
"""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from nbtoolkit.errors import ToolkitError
from nbtoolkit.planning import Plan
from nbtoolkit.step.modules import causal_model, swapped
from nbtoolkit.training.schedule import Schedule

# transformers 5.23 renamed this option, and warns of the old name.
_CHECKPOINTING = (
    "activation_checkpointing" if hasattr(SFTConfig, "activation_checkpointing") else "gradient_checkpointing"
)


class Steps(Protocol):
    """What the trainer drives."""

    @property
    def done(self) -> int: ...

    def compute_gradient(self) -> tuple[float, float]:
        """The loss and the gradient's norm."""

    def finish_step(self) -> tuple[dict[str, float], bool]:
        """What to log, and whether to go on."""


class StepTrainer(SFTTrainer):
    """`train()` goes on from `steps.done`, and may be called again after an error."""

    def __init__(self, module: Any, steps: Steps, schedule: Schedule, optimizer: Any, **parts: Any) -> None:
        self._steps, self._schedule, self._norm = steps, schedule, 0.0
        super().__init__(
            model=module,
            # Without a fingerprint datasets pickles the table, which fails if pyarrow lies outside site-packages.
            train_dataset=Dataset(pa.table({"step": [0]}), fingerprint="steps"),
            data_collator=lambda numbers: {"step": numbers[0]},
            optimizers=(optimizer, None),
            callbacks=[_Hooks(self)],
            **parts,
        )
        self.accelerator.device_placement = False
        self.remove_callback(PrinterCallback)
        self._own_optimizer = optimizer

    def _send_telemetry(self) -> None:
        """Nothing is sent."""

    def store_flos(self) -> None:
        """This is the Trainer's only collective. Without it, one rank may call `train()` again alone."""

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        return self.model.base_model  # accelerate prepares only the model itself.

    def get_train_dataloader(self) -> Any:
        numbers: Any = range(self._steps.done, self._schedule.steps)
        return torch.utils.data.DataLoader(numbers, collate_fn=self.data_collator, generator=torch.Generator())

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        first, factor = self._steps.done, self._schedule.rate_factor
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self._own_optimizer, lambda step: factor(first + step))
        return self.lr_scheduler

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        loss, self._norm = self._steps.compute_gradient()
        return torch.tensor(loss)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float:
        return self._norm


class _Hooks(TrainerCallback):
    def __init__(self, trainer: StepTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.global_step = self._trainer._steps.done

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs, goes_on = self._trainer._steps.finish_step()
        if args.report_to:
            self._trainer.callback_handler.on_log(args, state, control, logs)
        control.should_training_stop |= not goes_on


def require_trackers(names: tuple[str, ...]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise ToolkitError(
                f"report_to names {name}, which is not installed. Run `pip install {name}`, or leave it out."
            )


@contextlib.contextmanager
def trainer_for(
    module: Any, tokenizer: Any, plan: Plan, steps: Steps, schedule: Schedule, optimizer: Any, directory: Path | None
) -> Iterator[StepTrainer]:
    """Afterwards the model is as trl found it. `directory` is None on the ranks that write nothing."""
    base = causal_model(module)
    with contextlib.ExitStack() as stack:
        # trl wraps forward, and the Trainer edits the configs.
        stack.enter_context(swapped(base, "forward", base.forward))
        stack.enter_context(swapped(base, "generation_config", copy.deepcopy(base.generation_config)))
        stack.enter_context(swapped(base, "model_tags", None))
        stack.enter_context(swapped(base.config, "use_cache", False))
        with _random_state_kept():
            args = SFTConfig(
                output_dir=str(directory or "."),
                run_name=directory and directory.name,
                max_steps=schedule.steps,
                per_device_train_batch_size=plan.batch_size,
                learning_rate=plan.learning_rate,
                seed=plan.seed,
                use_cpu=True,
                bf16=False,
                fp16=False,
                max_grad_norm=0,
                logging_strategy="no",
                logging_nan_inf_filter=False,
                save_strategy="no",
                disable_tqdm=True,
                report_to=list(plan.report_to) if directory else [],
                dataset_kwargs={"skip_prepare_dataset": True},
                **{_CHECKPOINTING: False},
            )
            stack.enter_context(swapped(args, "place_model_on_device", False))
            trainer = StepTrainer(module, steps, schedule, optimizer, args=args, processing_class=tokenizer)
        trainer.processing_class = None  # Or the Trainer would rewrite the model's special tokens.
        try:
            yield trainer
        finally:
            if trainer.is_in_train:  # The trackers close their files on this.
                trainer.callback_handler.on_train_end(args, trainer.state, trainer.control)
            trainer.callback_handler.__dict__.clear()
            trainer.__dict__.clear()


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
