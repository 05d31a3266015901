"""One prompt on a CPU, which is decoded in other operations than a batch."""

import contextlib

import pytest
import torch

import nbtoolkit as nbt
from nbtoolkit.pretrained.families import FAMILIES
from nbtoolkit.step.decoding import decode, prompt_row
from tests.pipeline import assert_stock, with_random_adapter
from tests.tiny import FAST_FAMILIES

PROMPT, NEW_TOKENS = list(range(5, 17)), 56  # The answer outgrows every tiny window, and the cache twice.


def decoded_logits(model, each_token=lambda: None):
    """The logits at each new position, with the tokens prescribed, and all the tokens."""
    tokens, seen = torch.randint(5, 40, (NEW_TOKENS,), generator=torch.Generator().manual_seed(0)), []

    def pick(logits, rows):
        each_token()
        seen.append(logits[0].float())
        return tokens[len(seen) - 1, None]

    with model.computing() as stepper, stepper.installed():
        decode(stepper, [prompt_row(PROMPT)], pick, lambda row, token: len(seen) < NEW_TOKENS)
    return torch.stack(seen), torch.tensor([*PROMPT, *tokens[:-1]])


@pytest.mark.parametrize(
    ("family", "fields", "tolerance"),
    [
        *((family, {}, 1e-4) for family in FAST_FAMILIES if FAMILIES[family].packing),
        ("llama", {"quantization": "nf4"}, 1e-4),
        ("llama", {"dtype": "bf16"}, 2**-5),
        ("qwen2", {"dtype": "bf16", "quantization": "nf4"}, 2**-5),
        ("gpt2", {"dtype": "bf16"}, 2**-5),
    ],
    ids=str,  # .ci/floors leaves out the cases with nf4 in their names.
)
@pytest.mark.sample(6)
def test_each_token_has_the_logits_of_the_stock_model(tiny_model, family, fields, tolerance):
    model = with_random_adapter(tiny_model(family), **fields)
    ours, tokens = decoded_logits(model)
    assert_stock(model)
    with torch.no_grad():
        stock = model.module(input_ids=tokens[None]).logits[0, len(PROMPT) - 1 :].float()
    assert (ours - stock).norm(dim=1).max() < tolerance * stock.norm(dim=1).mean()


@pytest.mark.parametrize("is_alone", [True, False])
def test_onednn_is_only_switched_off_while_no_other_model_is_at_work(tiny_model, is_alone):
    model, other = (with_random_adapter(tiny_model()) for _ in range(2))
    switches = set()
    with other.computing() as stepper, contextlib.nullcontext() if is_alone else stepper.installed():
        decoded_logits(model, lambda: switches.add(torch.backends.mkldnn.enabled))
    assert switches == {not is_alone} and torch.backends.mkldnn.enabled


def test_onednn_is_on_again_after_an_interrupt(tiny_model):
    def interrupt():
        raise KeyboardInterrupt

    model = with_random_adapter(tiny_model())
    with pytest.raises(KeyboardInterrupt):
        decoded_logits(model, interrupt)
    assert torch.backends.mkldnn.enabled and nbt.generate(model, "Hi", max_new_tokens=4)
