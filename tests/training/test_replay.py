"""`replay`: its prompts, what a run trains on with it, and that such a run continues exactly."""

import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import nbtoolkit as nbt
from nbtoolkit import cli
from nbtoolkit.evaluation.forgetting import general_prompts
from nbtoolkit.events import Progress
from nbtoolkit.methods.replay import ANSWER_TOKENS, PROMPT_COUNT, prompt_texts, rows_per_epoch
from nbtoolkit.methods.sft import SftObjective
from nbtoolkit.planning.memory import generated_row_bytes
from nbtoolkit.planning.workload import epoch_order
from nbtoolkit.runs import replayed_answers, training_rows
from nbtoolkit.training import replaying
from tests import tiny
from tests.data import templates
from tests.devices import GPUS
from tests.methods import rewards, stock
from tests.pipeline import SYSTEM, Events, colours, interrupt, loaded, numbered, trained, weights_of
from tests.training import children

REPLAY = {"replay": 0.25, "verify": False}
# Words that belong to no subject.
COMMON = """a after an and are as at can comes do does how in into is many name of on our that the there three through
to what which who write you"""


def words_of(text):
    return re.findall(r"\w+", text.lower())


def answers_of(run):
    return replayed_answers.read(run.directory, run.record.fingerprint)


def planned(folder, rows, **fields):
    return nbt.plan(nbt.Recipe(folder, **fields), rows, machine="colab-t4", progress=None)


@pytest.fixture(scope="module")
def whole(tiny_model, tmp_path_factory):
    """Six undisturbed steps with replay, and the weights that they end on."""
    model, run = trained(tiny_model(), **REPLAY, output_dir=tmp_path_factory.mktemp("whole"))
    return run, weights_of(model)


@pytest.fixture
def no_more_answers(monkeypatch):
    return lambda: monkeypatch.setattr(replaying, "answer_tokens", lambda *_, **__: pytest.fail("answered again"))


def test_the_prompts_share_no_subject_answer_or_phrase_with_the_forgetting_check():
    def phrases(texts):
        return {tuple(words[n : n + 4]) for words in map(words_of, texts) for n in range(len(words) - 3)}

    prompts = prompt_texts()
    checked = general_prompts()
    assert len(set(prompts)) == len(prompts) == PROMPT_COUNT
    subjects = set(words_of(" ".join([*checked, *(word for right in checked.values() for word in right)])))
    assert subjects & set(words_of(" ".join(prompts))) <= set(COMMON.split())
    assert not phrases(prompts) & phrases(checked)


@pytest.mark.parametrize(("rows", "share", "replayed"), [(160, 0.125, 23), (3, 0.01, 1), (10, 0.9, 90), (1, 0.5, 1)])
def test_each_epoch_has_every_row_once_and_the_next_prompts_evenly_between_them(rows, share, replayed):
    recipe = nbt.Recipe("m", replay=share)
    orders = [epoch_order(recipe, np.arange(rows), epoch) for epoch in range(5)]
    for epoch, order in enumerate(orders):
        assert len(order) == rows + replayed == rows_per_epoch(share, rows)
        assert (order[order < rows] == epoch_order(recipe.replace(replay=0), np.arange(rows), epoch)).all()
        gaps = np.diff([*np.flatnonzero(order >= rows), len(order)])
        assert gaps.max() - gaps.min() <= 1
    numbers = np.concatenate([order[order >= rows] - rows for order in orders])
    assert numbers.tolist() == [number % PROMPT_COUNT for number in range(5 * replayed)]


@pytest.mark.parametrize("goes_on", [False, True])
def test_the_steps_get_the_starting_models_answers_and_a_cut_one_has_no_end_token(tiny_model, monkeypatch, goes_on):
    start = loaded(tiny_model(), max_steps=25, verify=False)
    fields = {"start_from": nbt.train(start, colours(), progress=None)} if goes_on else {}
    rows = []
    batch = SftObjective.batch
    monkeypatch.setattr(SftObjective, "batch", lambda *args: rows.extend(batch(*args).rows) or batch(*args))
    _, run = trained(tiny_model(), data=colours(system=SYSTEM), **REPLAY, **fields)

    stored = answers_of(run)
    expected = nbt.generate(start, prompt_texts()[:12], max_new_tokens=ANSWER_TOKENS, progress=None)
    assert [one.answer_tokens for one in stored] == [answer.tokens for answer in expected]
    assert any(answer.was_cut != goes_on for answer in expected)
    replayed = [row for row in rows if SYSTEM not in start.tokenizer.decode(row.input_ids)]
    assert len(rows) == 48
    for row, answer in zip(replayed, expected, strict=True):
        assert row.input_ids[row.trained].tolist() == answer.tokens
        assert (row.input_ids[-1] == start.tokenizer.eos_token_id) != answer.was_cut


def test_the_task_is_recorded_as_without_replay(tiny_model):
    rows = [{"thing": thing, "colour": colour} for thing, colour in tiny.COLOURS.items()] * 2
    data = nbt.load_data(rows, prompt="The {thing}?", response="colour", system="C", progress=None)
    fields = {"data": data, "max_steps": 2, "max_length": "auto", "verify": False}
    (_, without), (model, run) = (trained(tiny_model(), replay=share, **fields) for share in (0, 0.6))
    assert max(len(answer.row.input_ids) for answer in answers_of(run)) > run.record.longest_row
    assert run.record.trained == without.record.trained and model.system == "C"
    assert np.array_equal(*(training_rows.read(one.directory).prompts for one in (run, without)))
    assert run.record.identity == without.record.identity | {"replay": 0.6} != without.record.identity
    assert not (without.directory / "replay.json").exists() and "60% of the rows" in repr(run)


def test_the_plan_counts_the_replayed_rows_and_keeps_the_epochs(tiny_model):
    data = colours(160, system="Answer with one colour, and nothing else at all. " * 3)
    without, plan = (planned(tiny_model(), data, epochs="auto", replay=share) for share in (0, "auto"))
    assert (plan.replay, plan.epochs, plan.max_length) == (0.125, without.epochs, without.max_length)
    assert plan.steps == plan.epochs * 23 and plan.seconds > without.seconds * 23 / 20
    assert plan.memory.peak_bytes > without.memory.peak_bytes
    assert f"23 general prompts, which makes {plan.steps} steps from {without.steps}" in plan.reasons["replay"]
    assert "replay" in repr(plan) and "replay" not in without.reasons
    assert planned(tiny_model(), None, replay=0.5).seconds > planned(tiny_model(), None).seconds


def test_the_warning_of_too_little_training_counts_the_plans_steps(tiny_model):
    plan = planned(tiny_model(), colours(88), epochs=1, replay="auto")
    assert plan.steps == 13 and any(warning.startswith("13 steps at a learning rate") for warning in plan.warnings)


def test_the_plan_has_room_to_answer_where_the_steps_need_less(tiny_model):
    few, many = (planned(tiny_model(), colours(), replay=0.9, batch_size=1, max_steps=steps) for steps in (1, 40))
    anatomy = many.blueprint.anatomy
    needed = [plan.memory.activation_bytes + plan.memory.loss_bytes for plan in (few, many)]
    assert needed[0] < 32 * generated_row_bytes(anatomy, 3 * ANSWER_TOKENS, 2) < needed[1]


def stories(form="{}"):
    return [
        tiny.chat(f"Story {n}?", form.format(f"{word} went on and on, as such stories do. " * 4))
        for n, word in enumerate(["It", "She", "He", "We", "They", "All"])
    ]


@pytest.mark.parametrize(
    ("rows", "fields", "share", "why"),
    [
        (tiny.colour_rows(), {}, 0.125, "are labels"),
        ([tiny.chat(f"{n}?", f"{n} it is") for n in range(9)], {}, 0.125, "are short"),
        (stories('{{"story": "{}"}}'), {}, 0.125, "begin alike"),
        (stories(), {}, 0, "long and varied"),
        ([{"text": "The sky is blue."}], {}, 0, "plain text"),
        ([tiny.chat("A", "B")], {"max_length": 12}, 0, "no room"),
        (tiny.colour_rows(), {"template": None}, 0, "without a chat template"),
        (stock.pairs(), {"method": "dpo"}, 0, "pairs"),
        (rewards.prompts(), {"method": "grpo", "rewards": "valid_json"}, 0, "rewards"),
    ],
)
def test_auto_says_what_it_chose_and_why(tiny_model, rows, fields, share, why):
    folder = tiny_model(**fields) if "template" in fields else tiny_model()
    plan = planned(folder, rows, replay="auto", **{} if "template" in fields else fields)
    assert plan.replay == share and why in plan.reasons["replay"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"replay": 1}, "below 1, or 'auto'"),
        ({"replay": True}, "below 1, or 'auto'"),
        ({"replay": 1 - 1e-12}, "rows to each epoch"),
        ({"replay": 0.2, "max_length": 12}, "max_length of 12 leaves no room"),
        ({"replay": 0.2, "method": "dpo"}, "DPO learns from pairs.*replay=0"),
        ({"replay": 0.2, "method": "grpo", "rewards": "valid_json"}, "GRPO learns from rewards.*replay=0"),
    ],
)
def test_a_share_that_cannot_be_obeyed_is_refused(tiny_model, fields, words):
    with pytest.raises(nbt.ToolkitError, match=words):
        planned(tiny_model(), [tiny.chat("A", "B")], **fields)


def test_max_length_holds_for_replayed_rows_and_makes_another_run(tiny_model, whole):
    _, run = trained(tiny_model(), **REPLAY, max_length=45)
    assert max(len(answer.row.input_ids) for answer in answers_of(run)) == 45
    assert run.record.identity == whole[0].record.identity | {"replay_length": 45}


@pytest.mark.parametrize(
    ("model", "answer"),
    [
        ({"template": templates.REWRITING}, "<think>Hm</think>blue"),
        ({"template": templates.REWRITING}, "blue"),
        ({"family": "gpt2", "template": None}, "blue"),
    ],
)
def test_the_prompts_are_those_that_the_tuned_model_will_get(tiny_model, model, answer):
    tuned, run = trained(tiny_model(**model), data=[tiny.chat("The sky?", answer)] * 3, **REPLAY, max_steps=2)
    assert len(answers_of(run)) == 2
    for one in answers_of(run):
        assert one.prompt_tokens == tuned.chat_format.encode_prompt([{"role": "user", "content": one.prompt}])


def test_a_killed_run_continues_exactly_on_the_stored_answers(tiny_model, whole, no_more_answers):
    fields = REPLAY | {"max_steps": 6, "save_steps": 1}
    assert children.run(children.killed_while_saving, tiny_model(), **fields)[0] == -signal.SIGKILL
    no_more_answers()
    model, run = trained(tiny_model(), **fields)
    assert run.losses == whole[0].losses and torch.equal(weights_of(model), whole[1])
    assert trained(tiny_model(), **fields)[1].directory == run.directory


def test_a_background_run_may_be_stopped_while_it_answers_and_while_it_trains(tiny_model, whole, no_more_answers):
    model = loaded(tiny_model(), **REPLAY, max_steps=6)
    stops = [lambda event: getattr(event, "step", 0) == 3, lambda event: "Answering" in getattr(event, "task", "")]

    def listen(event):
        if stops and stops[-1](event):
            stops.pop()
            interrupt()

    run = nbt.train(model, colours(), background=True, progress=listen).wait()
    assert (run.status, run.losses, answers_of(run)) == ("interrupted", [], None)
    assert len(run.resume().wait().losses) == 3
    no_more_answers()
    assert run.resume().wait().losses == whole[0].losses


def test_damaged_answers_are_made_again_by_the_starting_model(tiny_model, whole):
    with pytest.raises(nbt.TrainingInterrupted) as stopped:
        trained(tiny_model(), **REPLAY, progress=Events(at_step=3, do=interrupt))
    file = stopped.value.run.directory / "replay.json"
    file.write_text(file.read_text("utf-8").replace('"answer_tokens": [', '"answer_tokens": [5, ', 1), "utf-8")
    with pytest.raises(nbt.ToolkitError, match="damaged or missing"):
        nbt.save_code(stopped.value.run, "train.py", progress=None)
    events = Events()
    assert trained(tiny_model(), **REPLAY, progress=events)[1].losses == whole[0].losses
    assert "answered again" in events.notes and Progress("Answering general prompts", 1, 1) in events


def test_answers_of_format_1_are_read():
    shutil.copy(Path(__file__).with_name("replay_format_1.json"), "replay.json")
    first, second = replayed_answers.read(Path(), "fingerprint")
    assert (first.prompt, first.row.input_ids.tolist(), second.row.trained.sum()) == ("I'm bored.", [1, 7, 8, 9, 2], 3)
    assert replayed_answers.read(Path(), "another run's") is None


def test_a_stored_run_with_replay_and_a_name_goes_on(no_more_answers):
    """Never to be regenerated: it was stopped after step 2 of 6, and its release went on to these losses."""
    shutil.copytree(Path(__file__).with_name("format_1") / "model", "model")
    shutil.copytree(Path(__file__).with_name("replay_format_3"), ".", dirs_exist_ok=True)
    (stored,) = nbt.list_runs("interrupted")
    no_more_answers()
    run = nbt.train(nbt.load(stored.recipe, progress=None), numbered(9, 3), progress=None)
    assert (run.directory, run.name, run.record.auto_rules) == (stored.directory, "Grüße, with replay", 2)
    assert run.losses[2:] == pytest.approx([5.266846, 5.158313, 5.057437, 5.016941], rel=1e-5)


def test_a_sweep_varies_it(tiny_model, whole):
    recipe = whole[0].recipe.replace(output_dir="runs")
    runs = nbt.sweep(recipe, colours(), eval_data=colours(6), replay=[0.5, 0, 0.25], progress=None)
    by_share = {run.record.settings["replay"]: run for run in runs}
    assert by_share[0.25].losses == whole[0].losses != by_share[0].losses
    assert answers_of(by_share[0.5])[:12] == answers_of(whole[0])


def test_the_command_line_has_it(tiny_model, capsys):
    colours().save("rows.jsonl")
    assert cli.main(["train", tiny_model(), "rows.jsonl", "--replay", "auto", "--no-verify", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["losses"]) == 4
    assert len(answers_of(nbt.list_runs()[0])) == 3


@pytest.mark.parametrize("device", GPUS)
def test_a_gpu_learns_what_the_cpu_does(tiny_model, whole, device):
    _, run = trained(tiny_model(), **REPLAY, device=device)
    assert run.losses == pytest.approx(whole[0].losses, rel=0.05)


@pytest.mark.slow
@pytest.mark.further
def test_three_processes_answer_and_learn_as_one_does(tiny_model):
    """Two batches of prompts leave one rank with nothing to answer."""
    _, alone = trained(tiny_model(), replay=0.8, verify=False, output_dir="alone")
    run = nbt.launch(alone.recipe.replace(output_dir="runs"), colours(), processes=3, progress=None)
    assert answers_of(run) == answers_of(alone) and len(answers_of(run)) == 39
    assert run.losses == pytest.approx(alone.losses, rel=1e-4)
