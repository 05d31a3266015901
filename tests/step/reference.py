"""The step's loss and gradients, and the same from stock transformers and peft, one row at a time."""

import dataclasses

import numpy as np
import torch

from nbtoolkit.data import Row
from nbtoolkit.pretrained.modules import autocast, trained_weights
from nbtoolkit.step.options import SpeedUps


def random_rows(lengths=(41, 23, 37, 22, 30, 14, 39), prefix=11):
    """Rows that share a prefix and have two answers each, with untrained tokens between and after them."""
    random = np.random.default_rng(0)
    shared, rows = random.integers(3, 384, prefix), []
    for length in lengths:
        trained = np.zeros(length, bool)
        trained[prefix + 1 + length // 8 : prefix + 3 + length // 8] = trained[-max(2, length // 5) : -1] = True
        rows.append(Row(np.concatenate([shared, random.integers(3, 384, length - prefix)]), trained))
    return rows


def branching_rows():
    """Two conversations whose turns repeat the earlier ones, a row that is there twice, and one that shares nothing."""
    random, rows = np.random.default_rng(1), []
    system = random.integers(3, 384, 9)
    for turns in (3, 2):
        history = system
        for _ in range(turns):
            history = np.concatenate([history, random.integers(3, 384, 12)])
            ids = np.concatenate([history, random.integers(3, 384, 6)])
            rows.append(Row(ids, np.arange(len(ids)) >= len(history)))
    return [*rows, rows[1], Row(random.integers(3, 384, 15), np.arange(15) > 9)]


def _collect(module, loss):
    gradient = torch.cat([weight.grad.flatten().cpu() for weight in trained_weights(module).values()])
    module.zero_grad()
    return float(loss), gradient


def stock(model, rows):
    targets, total = sum(int(row.trained.sum()) for row in rows), 0
    with model.computing(training=True) as stepper:
        for row in rows:
            ids = torch.tensor(row.input_ids, device=stepper.device)[None]
            labels = ids.masked_fill(~torch.tensor(row.trained, device=stepper.device), -100)
            with autocast(stepper.device, stepper.dtype):
                loss = model.module(input_ids=ids, labels=labels).loss * int(row.trained.sum()) / targets
            loss.backward()
            total += loss.detach()
    return _collect(model.module, total)


def ours(model, rows, *, tokens=128, checkpointing=False, scale=1, speed_ups=None, **options):
    targets = sum(int(row.trained.sum()) for row in rows)
    for weight in trained_weights(model.module).values():
        weight.grad = torch.zeros_like(weight)
    with model.computing(training=True) as stepper:
        stepper.options = dataclasses.replace(stepper.options, **options)
        stepper.micro_batch_tokens, stepper.checkpointing, stepper.speed_ups = (
            tokens,
            checkpointing,
            speed_ups or SpeedUps(),
        )
        with stepper.installed():
            total = stepper.add_gradients(
                stepper.split_per_worker(rows),
                lambda batch: -stepper.log_probs(batch).sum() / targets,
                lambda loss: loss * scale,
            )
    loss, gradient = _collect(model.module, total)
    return loss, gradient / scale


def errors(result, expected):
    return abs(result[0] - expected[0]) / expected[0], float((result[1] - expected[1]).norm() / expected[1].norm())


def assert_close(result, expected, tolerance=1e-4):
    assert max(errors(result, expected)) < tolerance
