"""The ResNet-18 example, against PyTorch itself. It downloads the pretrained weights."""

import jax
import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.stock_xla]


@pytest.fixture
def example():
    for module in ("torch", "huggingface_hub", "safetensors", "PIL"):
        pytest.importorskip(module)
    import import_resnet

    return import_resnet


def test_evaluation_logits_are_those_of_pytorch(example):
    assert example.logit_error() < 1e-4


@pytest.mark.parametrize("recipe", ["SGD", "RMSprop"])
def test_training_goes_on_as_in_pytorch(example, recipe):
    with jax.enable_x64():
        torch_losses, imported, fresh = example.continue_training(recipe, "float64")
    np.testing.assert_allclose(imported.losses, torch_losses, rtol=1e-9)
    assert imported.stats_error < 1e-9
    assert imported.movement_error < 1e-9
    assert fresh.movement_error > 0.1
