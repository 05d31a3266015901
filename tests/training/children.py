"""Training in real child processes. They are forked from a server that has imported the stack once."""

import gc
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import psutil
from torch import distributed

import nbtoolkit as nbt
from nbtoolkit.events import TrainingStarted
from nbtoolkit.runs import checkpoints
from tests.pipeline import Events, colours, loaded

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [__name__, "transformers.models.llama.modeling_llama", "nbtoolkit.training.job", "peft"]
)


def start(task, *args, **options):
    """The child, and the end of a pipe that gets the task's result."""
    results, sender = _context.Pipe(duplex=False)
    child = _context.Process(target=_main, args=(sender, os.getcwd(), task, args, options), daemon=True)
    child.start()
    sender.close()
    return child, results


def run(task, *args, **options):
    """The exit code, and the result if there was one."""
    child, pipe = start(task, *args, **options)
    result = _result(pipe)
    child.join(60)
    return child.exitcode, result


def results(started):
    """What each of these children returns, or None if it fails or dies. None of them is left running."""
    try:
        return [_result(pipe) for _, pipe in started]
    finally:
        for child, _ in started:
            child.kill()


def _result(pipe):
    assert pipe.poll(500), "the child hangs"
    try:
        return pipe.recv()
    except EOFError:
        return None


def join_group(rank, count):
    """Make this child one of `count` ranks."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=count)


def _main(sender, directory, task, args, options):
    os.chdir(directory)
    gc.freeze()  # As in conftest.py.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sender.send(task(*args, **options))


def signalled(folder, number, **fields):
    model = loaded(folder, **fields)
    try:
        nbt.train(model, colours(), progress=Events(at_step=3, do=lambda: os.kill(os.getpid(), number)))
    except nbt.TrainingInterrupted as stop:
        answer = nbt.generate(model, "Hi", max_new_tokens=2)
        return stop.run.status, len(stop.run.losses), answer, signal.getsignal(signal.SIGTERM)


def terminated_in_background(folder, **fields):
    def terminate():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)

    model = loaded(folder, **fields)
    nbt.train(model, colours(), background=True, progress=Events(at_step=3, do=terminate))
    time.sleep(60)


def killed_while_saving(folder, **fields):
    """Dies with the third checkpoint written but not yet named."""
    real, calls = checkpoints.checksum, []

    def checksum(path):
        calls.append(path)
        return real(path) if len(calls) < 3 else os.kill(os.getpid(), signal.SIGKILL)

    checkpoints.checksum = checksum
    nbt.train(loaded(folder, **fields), colours(), progress=None)


def paused(folder, **fields):
    """Holds its run at step 2 until the file "go" appears."""

    def hold():
        Path("holding").touch()
        while not Path("go").exists():
            time.sleep(0.05)

    return nbt.train(loaded(folder, **fields), colours(), progress=Events(at_step=2, do=hold)).losses


def disk_fills_up(folder, **fields):
    def limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    model = loaded(folder, **fields)
    try:
        nbt.train(model, colours(), progress=Events(at_step=3, do=lambda: limit(20_000)))
    except nbt.ToolkitError as error:
        limit(resource.RLIM_INFINITY)
        nbt.export(model, "rescued", format="adapter", progress=None)
        return str(error)


def address_space_limited(folder, rows, spare_bytes, **fields):
    model, data, events = loaded(folder, **fields), nbt.load_data(rows, progress=None), Events()

    def listen(event):
        events(event)
        if spare_bytes and isinstance(event, TrainingStarted):
            resource.setrlimit(
                resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare_bytes, resource.RLIM_INFINITY)
            )

    return nbt.train(model, data, progress=listen).losses, events.notes


def killed_while_replacing(run, path):
    """Dies with the earlier export set aside, and the new one not yet in its place."""
    Path.replace = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
    nbt.export(run, path, format="adapter", overwrite=True, progress=None)
