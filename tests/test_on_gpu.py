"""What only a GPU has: its own allocator, generators and SDPA backends, and a second card."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, bias, sdpa_kernel

import nbtoolkit as nbt
from nbtoolkit import hardware
from nbtoolkit.common.units import MIB
from nbtoolkit.model.verification import rounding
from nbtoolkit.planning import memory
from nbtoolkit.pretrained.modules import trained_weights
from nbtoolkit.step.gated_mlp import GATES, LigerGate
from tests.devices import GPUS
from tests.pipeline import Events, colours, loaded, trained, with_random_adapter
from tests.step.reference import assert_close, ours, random_rows, stock
from tests.step.stand_ins import install_liger_swiglu

pytestmark = pytest.mark.parametrize("device", GPUS)


@pytest.fixture(autouse=True)
def _cuda_only(device):
    if not device.startswith("cuda"):
        pytest.skip("these use torch.cuda")


def texts(count, length):
    return nbt.load_data([{"text": f"{number}" + "x" * length} for number in range(count)], progress=None)


def peak_over_estimate(model, data):
    hardware.release_cached(model.plan.device)
    held = hardware.bytes_in_use(model.plan.device) - model.weights_bytes
    return (nbt.train(model, data, progress=None).peak_bytes - held) / model.plan.memory.peak_bytes


def test_a_capped_allocator_is_survived_with_the_same_losses(tiny_model, device):
    folder, data, events = (
        tiny_model(hidden_size=16, intermediate_size=4096, num_hidden_layers=4),
        texts(8, 250),
        Events(),
    )
    fields = {"device": device, "dtype": "auto", "max_steps": 2, "lora_rank": 2}
    expected = trained(folder, data=data, output_dir="free", **fields)[1]
    model = loaded(folder, **fields)
    hardware.release_cached(device)
    cap = torch.cuda.memory_reserved(device) + 80 * MIB
    torch.cuda.set_per_process_memory_fraction(cap / nbt.probe().device(device).total_bytes, device)
    try:
        run = nbt.train(model, data, progress=events)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    assert "Out of memory in step 1" in events.notes and run.peak_bytes <= cap < expected.peak_bytes
    assert run.losses == pytest.approx(expected.losses, rel=rounding(model))


@pytest.mark.parametrize(
    ("family", "quantization", "fast"),
    [
        ("llama", "none", True),
        ("llama", "nf4", True),
        ("llama", "none", False),
        ("qwen3_5_moe", "nf4", True),
        ("mistral3", "none", True),
    ],
)
def test_a_model_split_over_two_cards_trains_answers_and_exports(
    tiny_model, device, family, quantization, fast, monkeypatch
):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    monkeypatch.setattr(memory, "DRIVER_BYTES", 0)  # Beside it, a tiny model's layers would not count.
    folder = tiny_model(family, num_hidden_layers=6, **{"layer_types": None} if family == "qwen3_5_moe" else {})
    fields = {"dtype": "auto", "quantization": quantization, "fast": fast, "max_steps": 3, "offload": False}
    fields |= {"gradient_checkpointing": False, "micro_batch_tokens": 128, "max_length": 128}
    whole, expected = trained(folder, device=device, output_dir="whole", **fields)
    without_spare = nbt.plan(whole.plan.recipe.replace(memory_limit="1KiB"), colours())
    limit = int(0.9 * without_spare.memory.required_bytes)
    plan = nbt.plan(whole.plan.recipe.replace(device="cuda", memory_limit=limit, output_dir="split"), colours())
    model, events = nbt.load(plan, progress=None), Events()
    run = nbt.train(model, colours(), progress=None)
    assert len({weight.device for weight in model.module.parameters() if weight.requires_grad}) == 2
    assert run.verified == expected.verified and run.losses == pytest.approx(expected.losses, rel=rounding(model))
    # The two adapters differ by rounding, at which a random model's answers part. So both answer with the same one.
    learned = trained_weights(model.module)
    for name, weight in trained_weights(whole.module).items():
        weight.data.copy_(learned[name].data)
    scores = [
        nbt.evaluate(one, colours(6), max_new_tokens=4, forgetting=False, progress=None) for one in (model, whole)
    ]
    assert scores[0].answers == scores[1].answers
    nbt.export(model, "merged", progress=events)
    assert "matches the trained one" in events.notes


@pytest.mark.parametrize("fields", [{"fast": False}, {"lora_dropout": 0.1, "report_to": "tensorboard"}])
def test_training_leaves_every_card_as_it_was(tiny_model, device, fields):
    def state():
        generators = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        return [item.tolist() for item in generators], torch.cuda.current_device()

    model = loaded(tiny_model(), device=device, dtype="auto", max_steps=2, **fields)
    before = state()
    nbt.train(model, colours(), progress=None)
    assert state() == before and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_first_card_trains_too(tiny_model, device):
    expected = trained(tiny_model(), output_dir="cpu")[1].losses
    model, run = trained(tiny_model(), device="cuda:0", dtype="auto")
    assert run.losses == pytest.approx(expected, rel=2 * rounding(model))


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("dtype", ["auto", "fp32"])
def test_a_fused_kernel_other_than_cudnn_takes_every_call(tiny_model, device, fast, dtype, monkeypatch):
    if not hardware.efficient_sdpa(nbt.probe(), device, "fp16"):
        pytest.skip("this card has no fused SDPA")
    real, cudnn = functional.scaled_dot_product_attention, []

    def watched(*args, **options):
        cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]), monkeypatch.context() as patch:
            patch.setattr(
                functional, "scaled_dot_product_attention", real
            )  # torch's masks look for this very function.
            return real(*args, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    model, run = trained(tiny_model(), device=device, dtype=dtype, attention="sdpa", fast=fast, max_steps=1)
    nbt.generate(model, "Hi", max_new_tokens=2)
    assert run.verified != "fell back" and cudnn and not any(cudnn)


def test_long_rows_on_the_stock_step_take_the_memory_that_was_planned(tiny_model, device):
    folder = tiny_model(max_position_embeddings=2048, num_attention_heads=16, num_hidden_layers=6)
    model = loaded(folder, device=device, dtype="auto", fast=False, max_length="auto", max_steps=1)
    assert 0.75 < peak_over_estimate(model, texts(1, 2000)) < 1.15


def test_packed_sdpa_without_a_fused_kernel_is_planned_as_quadratic(tiny_model, device, monkeypatch):
    monkeypatch.setattr(hardware, "efficient_sdpa", lambda *args: False)
    folder = tiny_model(max_position_embeddings=2048, num_hidden_layers=8)
    model = loaded(folder, device=device, dtype="auto", attention="sdpa", max_length="auto", max_steps=1)
    with sdpa_kernel(SDPBackend.MATH):
        assert 0.75 < peak_over_estimate(model, texts(1, 1000)) < 1.15


def test_rocm_gets_an_explicit_mask_for_the_shared_prefix(tiny_model, device, monkeypatch):
    """Older ROCm builds put the lower-right mask at the top left."""
    model = with_random_adapter(tiny_model(), device=device)
    expected = stock(model, random_rows())
    monkeypatch.setattr(bias, "causal_lower_right", bias.causal_upper_left)
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert_close(ours(model, random_rows(), attention="sdpa"), expected, 16 * rounding(model))


def test_the_check_before_training_stays_within_the_plan_of_a_tiny_job(tiny_model, device):
    folder = tiny_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=6, vocab_size=32768)
    model = loaded(folder, device=device, dtype="auto", batch_size=1, max_length="auto", max_steps=1)
    assert peak_over_estimate(model, colours()) < 1.05


def test_offload_pins_no_more_ram_than_planned_however_late_the_copies_end(tiny_model, device, monkeypatch):
    """Here a copy to the card lasts until the host waits for an event that was recorded after it."""
    under_way = {}  # Each copy's source, and what that held when the copy began.
    most_pinned = 0
    real_copy = torch.Tensor.copy_

    def finish(sources):
        for source in under_way.keys() & set(sources):
            assert torch.equal(source, under_way.pop(source)), "a buffer was written to while it was being copied"

    class Event(torch.cuda.Event):
        earlier = ()

        def record(self, stream=None):
            self.earlier = list(under_way)
            super().record(stream)

        def synchronize(self):
            super().synchronize()
            finish(self.earlier)

    def copy(target, source, non_blocking=False):
        nonlocal most_pinned
        if non_blocking and target.is_cuda and source.is_cpu:
            under_way[source] = source.clone()
            blocks = {held.untyped_storage().data_ptr(): held.untyped_storage().nbytes() for held in under_way}
            most_pinned = max(most_pinned, sum(2 ** (size - 1).bit_length() for size in blocks.values()))
        return real_copy(target, source, non_blocking)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    folder = tiny_model(num_hidden_layers=6, intermediate_size=136)
    model = with_random_adapter(folder, device=device, offload=True)
    expected = stock(with_random_adapter(folder, device=device), random_rows())
    monkeypatch.setattr(torch.Tensor, "copy_", copy)
    assert_close(ours(model, random_rows(), checkpointing=True), expected, 16 * rounding(model))
    layers = sum(layer.weights.total for layer in model.plan.blueprint.anatomy.layers) * 4
    assert most_pinned == model.plan.memory.host_bytes - layers == 2 * layers / 6
    finish(under_way)


def test_ligers_swiglu_launches_on_its_tensors_card(device, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    install_liger_swiglu(monkeypatch)
    gate, up, grad = torch.randn(3, 4, 8).to("cuda:1")

    def results(kernel):
        product, through = kernel.again(gate, up)
        return [kernel.with_autograd(gate, up), kernel.product(gate, up), product, *through(grad.clone())]

    with torch.cuda.device(0):
        torch.testing.assert_close(results(LigerGate()), results(GATES["silu"]))


@pytest.mark.hub
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_smollm2_trains_and_answers_as_on_the_cpu(device, quantization):
    data = nbt.load_data(nbt.sample_path("tickets_train"), progress=None)[:4]
    fields = {"data": data, "quantization": quantization, "max_steps": 2, "batch_size": 2, "learning_rate": 1e-3}
    on_cpu, expected = trained("HuggingFaceTB/SmolLM2-135M-Instruct", output_dir="cpu", verify=False, **fields)
    on_cpu.unload()
    model, run = trained(on_cpu.plan.model, device=device, dtype="auto", **fields)
    assert run.verified == "passed" and run.losses == pytest.approx(expected.losses, rel=8 * rounding(model))
    assert "Paris" in nbt.generate(model, "What is the capital of France?", max_new_tokens=8, adapter=False)
    model.unload()
