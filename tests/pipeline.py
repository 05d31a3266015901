"""Short ways through the pipeline on tiny models."""

import torch

import nbtoolkit as nbt
from nbtoolkit.events import Note, Step
from nbtoolkit.model.lora import adapter_weights, add_adapter
from tests import tiny

SYSTEM = "Answer with one colour."


def colours(count=24, **options):
    return nbt.load_data(tiny.colour_rows(count), progress=None, **options)


def numbered(count, labels):
    """Rows whose answers are so many labels."""
    return nbt.load_data([tiny.chat(f"{n}?", f"label_{n % labels}") for n in range(count)], progress=None)


def loaded(folder, **fields):
    fields = {"device": "cpu", "dtype": "fp32", "learning_rate": 5e-3, "max_length": 256} | fields
    return nbt.quantize(nbt.load(nbt.Recipe(folder, **fields), progress=None), progress=None)


def with_random_adapter(folder, **fields):
    """A fresh adapter is zero, which would hide half of the gradients and all of its effect."""
    model = loaded(folder, **fields)
    add_adapter(model)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in adapter_weights(model.module).values():
            weight.copy_(0.03 * torch.randn(weight.shape, generator=generator))
    return model


def trained(folder, *, data=None, progress=None, eval_data=None, **fields):
    model = loaded(folder, **{"max_steps": 6} | fields)
    return model, nbt.train(model, data or colours(), eval_data=eval_data, progress=progress)


def weights_of(model):
    return torch.cat([weight.detach().flatten().cpu() for weight in adapter_weights(model.module).values()])


class Events(list):
    """A listener that records, and can raise after a step."""

    def __init__(self, *, at_step=None, do=None):
        self.at_step, self.do = at_step, do

    def __call__(self, event):
        self.append(event)
        if isinstance(event, Step) and event.step == self.at_step:
            self.do()

    def __bool__(self):
        return True

    @property
    def notes(self):
        return " ".join(event.message for event in self if isinstance(event, Note))

    @property
    def steps(self):
        return [event.step for event in self if isinstance(event, Step)]


def interrupt():
    raise KeyboardInterrupt


def assert_stock(model):
    """No forward, hook or attention of ours or of trl's is left."""
    for name, module in model.module.named_modules():
        assert "forward" not in vars(module), name
        has_hooks = module._forward_hooks or module._forward_pre_hooks
        assert not (module.training or (has_hooks and not hasattr(module, "parametrizations"))), name
    assert model.module.config._attn_implementation == model.plan.attention
    assert model.module.config.get_text_config().use_cache
