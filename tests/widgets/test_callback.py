import math

import pytest
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import nbtoolkit as nbt
from nbtoolkit.events import TrainingStarted
from nbtoolkit.widgets.callback import TrainerDashboard
from tests.devices import DEVICES
from tests.own_code import sft_trainer


def logged(trainer, name):
    return {logs["step"]: logs[name] for logs in trainer.state.log_history if name in logs}


def plain_trainer(folder, *callbacks, **settings):
    config = TrainingArguments("out", use_cpu=True, disable_tqdm=True, **{"save_strategy": "no"} | settings)
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8
    return Trainer(AutoModelForCausalLM.from_pretrained(folder), config, train_dataset=rows, callbacks=list(callbacks))


@pytest.mark.parametrize("device", DEVICES)
def test_it_shows_the_curve_speed_and_gauge_of_an_sft_trainer(tiny_model, device):
    setup, callback = nbt.Setup(device), nbt.DashboardCallback()
    with setup.applied():
        settings = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
        trainer = sft_trainer(tiny_model(), setup, callbacks=[callback], **settings)
        trainer.train()
    dashboard, losses = callback.dashboard, logged(trainer, "loss")
    assert dashboard.logged_steps == [2, 4, 6] and dashboard.losses == list(losses.values())
    assert f"{losses[2]:.3f} to {losses[6]:.3f} in 6 steps" in dashboard.chart.value
    for words in (
        "Finished · step 6 of 6",
        f"held-out loss {logged(trainer, 'eval_loss')[6]:.3f}",
        "tokens a second",
    ):
        assert words in dashboard.status.value
    assert (
        dashboard.gauge.device == device
        and dashboard.gauge.reading.peak
        and "when training ended" in repr(dashboard.gauge)
    )


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, list(range(2, 23, 2))), ({"logging_steps": 11}, [11, 22]), ({"logging_strategy": "no"}, [22])],
)
def test_only_a_default_logging_interval_is_narrowed(tiny_model, settings, steps, capsys):
    callback = nbt.DashboardCallback()
    plain_trainer(tiny_model(), callback, max_steps=22, **settings).train()
    assert callback.dashboard.logged_steps == steps and "Finished · step 22 of 22" in capsys.readouterr().err
    assert "step" in repr(callback.dashboard).rpartition("·")[2]  # Its speed, since this Trainer counts no tokens.


def test_a_resumed_run_has_its_earlier_curve_and_an_interrupted_one_is_stopped(tiny_model):
    class Interrupting(TrainerCallback):
        def on_save(self, *args, **objects):
            raise KeyboardInterrupt

    callback, settings = nbt.DashboardCallback(), {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    with pytest.raises(KeyboardInterrupt):
        plain_trainer(tiny_model(), callback, Interrupting(), **settings).train()
    first = callback.dashboard
    plain_trainer(tiny_model(), callback, **settings).train(resume_from_checkpoint=True)
    assert repr(first).startswith("Stopped · step 2 of 4") and "when training ended" in repr(first.gauge)
    assert callback.dashboard.logged_steps == [1, 2, 3, 4] and callback.dashboard.losses[:2] == first.losses


def test_tokens_a_second_rewards_and_a_lost_loss_come_from_the_logs():
    dashboard = TrainerDashboard()
    dashboard(TrainingStarted("", "cpu", 10))
    for step in (1, 2):
        dashboard.add_step(step, 2.0)
        dashboard.add_logs(step, {"loss": 0.0, "reward": step / 4, "num_tokens": 600 * step, "note": "text"})
    dashboard.add_logs(2, {"eval_loss": 0.0, "eval_reward": 0.75})
    assert repr(dashboard).endswith("reward 0.500 · held-out reward 0.750 · 300 tokens a second · 16 s left")
    dashboard.add_logs(3, {"loss": math.nan})
    dashboard.finish()
    assert "step 3 is not finite" in dashboard.notes.value
