import pytest
import torch

from tests.pipeline import trained, weights_of


@pytest.fixture(scope="session")
def undisturbed(tiny_model, tmp_path_factory):
    """`undisturbed(model, run)` asserts the weights and losses of six steps that nothing got in the way of."""
    reference, expected = trained(tiny_model(), output_dir=tmp_path_factory.mktemp("undisturbed"))
    weights = weights_of(reference)

    def check(model, run, *, exactly=True):
        assert run.status == "finished"
        assert run.losses == (expected.losses if exactly else pytest.approx(expected.losses, rel=1e-4))
        assert torch.allclose(weights_of(model), weights, rtol=0, atol=0 if exactly else 1e-3)

    return check
