"""The code that trains a run again, in sections that make a script or the cells of a notebook.

A value enters the code only through `!a`, which makes any text a literal, so nothing of a user's can run.
"""

from __future__ import annotations

import json
import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nbtoolkit.common.files import JsonObject
from nbtoolkit.data import ChatFormat
from nbtoolkit.exporters.plain_code.draft import WIDTH, Draft, call
from nbtoolkit.exporters.plain_code.model_code import ModelCode
from nbtoolkit.exporters.plain_code.retracing import RetracedRun
from nbtoolkit.methods import method_named
from nbtoolkit.methods.plain_code.parts import CodeInputs, MethodCode, packed
from nbtoolkit.planning.workload import turn_groups, warmup_steps
from nbtoolkit.pretrained import hub
from nbtoolkit.runs.reward_source import RewardSource
from nbtoolkit.step.options import draws_random_numbers

# The tokens of a forward pass, unless the recipe names a number. The script must fit on other machines too.
_PASS_TOKENS = 2048
_LIBRARIES = ("torch", "transformers", "peft", "trl", "datasets", "accelerate", "bitsandbytes")
_OTHER_IMPORTED = ("numpy", "pandas", "safetensors", "tokenizers", "triton", "tqdm", "yaml", "regex", "packaging")

_ONLY_LORA_DECAYS = """\
def get_decay_parameter_names(self, model):  # The other trained weights do not start at zero.
    return [name for name, _ in model.named_parameters() if ".lora_A." in name or ".lora_B." in name]"""
_REPLAYED_ROWS = """\
# General prompts with the starting model's own answers, against forgetting. One that was cut short has no end token.
replayed = [json.loads(line) for line in ({file}).read_bytes().splitlines()]
dataset = Dataset.from_list([*dataset, *replayed]).select_columns(["input_ids", "labels"])"""
_REPLAYED_ORDER = """\
def order(epoch, of_task=order, share={share!a}):  # Each epoch spreads the next replayed rows between the others.
    count = max(1, round(len(rows) * share / (1 - share)))
    numbers = (epoch * count + np.arange(count)) % len(replayed)
    return np.insert(of_task(epoch), np.arange(count) * len(rows) // count, len(rows) + numbers).tolist()"""
_WHOLE_SCHEDULE = """\
def create_scheduler(self, num_training_steps, optimizer=None):
    return super().create_scheduler({steps}, optimizer)"""


class Section(NamedTuple):
    """A cell of the notebook, or a paragraph of the script."""

    title: str
    blocks: list[str]


class Script:
    """The code for one run.

    Attributes:
        summary: What it does and needs, as lines of plain text.
        differences: A sentence for each thing that it cannot do as the run did.
        sections: The code.
        files: What must lie beside it, by name.
    """

    def __init__(self, retraced: RetracedRun, rewards: RewardSource | None, path: Path, *, is_notebook: bool) -> None:
        self._retraced = retraced
        self._settings = retraced.settings
        self._record = retraced.run.record
        self._is_notebook = is_notebook
        self._draft = draft = Draft(path)
        self._model = model = ModelCode(retraced, draft)
        self._groups = turn_groups(retraced.examples) if self._record.joins_turns else None
        self._method = self._method_code()
        self._draft.differences += [*self._method.differences, *(rewards.differences if rewards else ())]
        self._note_what_the_run_had()
        sections = [
            Section("Load the model", [model.hardware(), model.tokenizer(), model.model()]),
            Section("Add the adapter", [model.adapter()]),
            Section("Read the rows", [self._rows(rewards), self._order(), *self._method.definitions, *self._replay()]),
            Section("Train", [self._trainer_class(), self._config(), self._training()]),
        ]
        self.sections = [Section("Set up", self._preamble()), *sections]
        self.summary = self._summary()
        self.files = draft.files
        self.differences = draft.differences

    def _method_code(self) -> MethodCode:
        retraced = self._retraced
        settings = self._settings
        method = method_named(settings.method)
        chat = ChatFormat(retraced.tokenizer, self._record.trained.kinds)
        asked_tokens = retraced.run.recipe.micro_batch_tokens
        pass_tokens = _PASS_TOKENS if asked_tokens == "auto" else asked_tokens
        inputs = CodeInputs(
            settings=settings,
            options=method.options(settings),
            data=retraced.data,
            examples=retraced.examples,
            chat=chat,
            stop_tokens=sorted({*chat.stop_ids, *self._configured_stop_tokens()}),
            steps=self._record.total_steps,
            rows_per_pass=max(1, pass_tokens // retraced.examples.max_length),
        )
        return method.plain_code(inputs)

    def _configured_stop_tokens(self) -> list[int]:
        """The end tokens of the generation config that `from_pretrained` would give the model."""
        from transformers import GenerationConfig

        generation_config = self._model.skeleton.generation_config
        snapshot = hub.local_snapshot(self._settings.model, revision=self._settings.revision)
        if snapshot and (snapshot / "generation_config.json").exists():
            generation_config = GenerationConfig.from_pretrained(snapshot)
        ids = generation_config.eos_token_id
        return [ids] if isinstance(ids, int) else list(ids or ())

    def _note_what_the_run_had(self) -> None:
        """Note those of the run's means that stock code lacks."""
        settings = self._settings
        config = self._retraced.config
        options = method_named(settings.method).options(settings)
        if draws_random_numbers(config, settings.lora_dropout) and not options.get("disable_dropout"):
            self._draft.differences.append("Dropout draws other random numbers, so the losses are close and not equal.")
        if settings.offload is True:
            self._draft.differences.append("The run kept layers in RAM. Here the whole model must fit on one device.")
        stored = hub.stored_quantization(config)
        if stored and stored != settings.quantization:
            self._draft.differences.append(
                f"The run unpacked the model's {stored!a} weights. Here transformers decides."
            )
        if self._record.best_step:
            best_step = self._record.best_step
            self._draft.differences.append(
                f"Early stopping kept step {best_step:,}. This stops there, without evaluating."
            )

    def _summary(self) -> list[str]:
        versions = self._record.versions
        needed = [name for name in _LIBRARIES if name != "bitsandbytes" or self._settings.quantization != "none"]
        releases = {name: re.match(r"[\d.]*", str(versions.get(name, ""))) for name in needed}
        libraries = ", ".join(f"{name} {match[0] if match else ''}".strip(" .") for name, match in releases.items())
        return [
            f"Trains a LoRA adapter with {self._method.trl_name}, and saves it as adapter/ in the working folder.",
            textwrap.fill(f"Written for {libraries}.", WIDTH),
        ]

    # The sections

    def _preamble(self) -> list[str]:
        """The imports. It is written last, when all are known."""
        for module, name in [("json", ""), ("os", ""), ("pathlib", "Path"), ("torch", ""), *self._method.imports]:
            self._draft.use(module, name)
        self._draft.use("numpy as np")
        self._draft.use("datasets", "Dataset")
        standard: list[str] = []
        others: list[str] = []
        for module, names in sorted(self._draft.imports.items(), key=lambda item: ("" not in item[1], item[0])):
            line = f"import {module}" if "" in names else f"from {module} import {', '.join(sorted(names))}"
            if len(line) > WIDTH:
                line = call(f"from {module} import ", ", ".join(sorted(names)))
            (standard if module in sys.stdlib_module_names else others).append(line)

        stem = self._draft.path.stem
        if not self._is_notebook and stem in (*sys.stdlib_module_names, *_LIBRARIES, *_OTHER_IMPORTED):
            standard.remove("import os")
            standard[:0] = [
                "import os, sys  # Without the next line, this file would hide the module that has its name.",
                "sys.path = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]",
            ]
        here = "HERE = Path.cwd()" if self._is_notebook else "HERE = Path(__file__).absolute().parent"
        no_telemetry = 'os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # trl would report each trainer.'
        constants = [here, f"MODEL = {self._model.model_name()}"]
        return ["\n".join([*standard, "", no_telemetry, *others, "", *constants])]

    def _rows(self, rewards: RewardSource | None) -> str:
        rows = self._method.rows
        if self._groups is not None:
            rows = [row | {"conversation": group} for row, group in zip(rows, self._groups.tolist(), strict=True)]
        file = self._draft.file("rows.jsonl", _json_lines(rows))
        lines = [f"rows = [json.loads(line) for line in ({file}).read_bytes().splitlines()]"]
        if rewards:
            self._draft.use("runpy")
            file = self._draft.file("rewards.py", rewards.text.encode())
            lines.append(f'rewards = runpy.run_path(str({file}))["REWARDS"]')
        return "\n".join(lines)

    def _order(self) -> str:
        """The order of the examples in an epoch, as `epoch_order` has it."""
        shuffled = f"np.random.RandomState([{self._settings.seed}, epoch]).permutation"
        if not self._settings.shuffle:
            return "def order(epoch):  # The run did not shuffle its rows.\n    return list(range(len(rows)))"
        if self._groups is None:
            return f"def order(epoch):  # The run's own shuffle.\n    return {shuffled}(len(rows)).tolist()"
        return (
            "def order(epoch):  # The run's own shuffle, which keeps the turns of a conversation together.\n"
            '    conversations = [row["conversation"] for row in rows]\n'
            f"    places = np.argsort({shuffled}(max(conversations) + 1))\n"
            '    return np.argsort(places[conversations], kind="stable").tolist()'
        )

    def _replay(self) -> list[str]:
        """The code that adds the replayed rows to the dataset and to the order, as `interleaved` does."""
        rows: list[JsonObject] = []
        for answer in self._retraced.replayed:
            input_ids, trained = answer.row
            tokens = {"input_ids": input_ids.tolist(), "labels": np.where(trained, input_ids, -100).tolist()}
            rows.append({"prompt": answer.prompt, "answer": answer.answer, **tokens})
        if not rows:
            return []
        file = self._draft.file("replay.jsonl", _json_lines(rows))
        return [_REPLAYED_ROWS.format(file=file), _REPLAYED_ORDER.format(share=self._settings.replay)]

    def _trainer_class(self) -> str:
        settings = self._settings
        name = self._method.trl_name
        self._draft.use("trl", f"{name}Config", f"{name}Trainer")
        overrides = list(self._method.overrides)
        if settings.weight_decay and (settings.new_tokens or settings.lora_variant == "dora"):
            overrides.append(_ONLY_LORA_DECAYS)
        if self._record.best_step:
            overrides.append(_WHOLE_SCHEDULE.format(steps=self._record.total_steps))
        return f"class Trainer({name}Trainer):\n" + textwrap.indent("\n\n".join(overrides), "    ")

    def _config(self) -> str:
        settings = self._settings
        record = self._record
        schedule = {
            "max_steps": record.best_step or record.total_steps,
            "learning_rate": settings.learning_rate,
            "lr_scheduler_type": "constant_with_warmup" if settings.schedule == "constant" else settings.schedule,
            "warmup_steps": warmup_steps(settings, record.total_steps),
            "weight_decay": settings.weight_decay,
            "max_grad_norm": settings.max_grad_norm,
            "seed": settings.seed,
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "report_to": list(settings.report_to),
        }
        schedule |= {"save_steps": settings.save_steps} if settings.save_steps else {"save_strategy": "no"}
        if hasattr(self._retraced.config.get_text_config(), "output_router_logits"):
            schedule["router_aux_loss_coef"] = 0.0
        if not self._model.skeleton.supports_gradient_checkpointing:
            schedule["gradient_checkpointing"] = False
        arguments = [
            *packed({"output_dir": "checkpoints" if settings.save_steps else "adapter"} | schedule),
            "# A step is split into passes to save memory. The split does not change what is learned.",
            *self._method.config,
            "# trl's default is bf16 on any device, so both are named. fp16 comes with loss scaling.",
            'bf16=dtype == torch.bfloat16, fp16=dtype == torch.float16, use_cpu=device == "cpu",',
        ]
        one_card = (
            "config._n_gpu = min(config.n_gpu, 1)  # DataParallel would break. CUDA_VISIBLE_DEVICES picks the card."
        )
        return "\n".join(
            [f"config = {self._method.trl_name}Config(", *(f"    {line}" for line in arguments), ")", one_card]
        )

    def _training(self) -> str:
        settings = self._settings
        method = self._method
        arguments = ["model", "args=config", "train_dataset=dataset", "processing_class=tokenizer"]
        lines = [call("trainer = Trainer", ", ".join([*arguments, *method.trainer_arguments]))]
        if settings.quantization != "none" or settings.new_tokens:
            lines = [
                "in_fp32 = [(weight, weight.data.float()) for weight in model.parameters() if weight.requires_grad]",
                *lines,
                "for weight, values in in_fp32:  # trl casts a QLoRA adapter to bf16, which fp16 cannot train.",
                "    weight.data = values",
            ]
        if method.has_reference and settings.new_tokens and (file := self._model.start_file):
            lines.append(f'set_peft_model_state_dict(model, load_file({file}), "ref")  # trl leaves the tokens out.')
        losses = self._retraced.run.losses
        of_run = f"  # The run had {losses[0]:.6g}." if losses else ""
        lines += [
            "trainer.train()",
            f'print("First loss:", trainer.state.log_history[0]["loss"]){of_run}',
            'model.save_pretrained("adapter", selected_adapters=["default"], save_embedding_layers=False)',
            'tokenizer.save_pretrained("adapter")',
        ]
        return "\n".join(lines)


def _json_lines(rows: list[JsonObject]) -> bytes:
    """The content of a .jsonl file. Columns may hold half a character, which becomes JSON's escape for it."""
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows).encode(errors="backslashreplace")
