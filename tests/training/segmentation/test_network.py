# ruff: noqa: E402
import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the `train` extra is not installed")
pytest.importorskip("onnx", reason="the `train` extra is not installed")

from prostate_cad.detection.segmentation.network import GlandNetwork
from prostate_cad.detection.segmentation.segmenter import compute_dice
from prostate_cad.errors import UserError
from prostate_cad.training.segmentation import trainer
from prostate_cad.training.segmentation.export import to_onnx
from prostate_cad.training.segmentation.network import fit_gland_network
from prostate_cad.training.segmentation.sampling import cache_example, sample_segmentation_batch
from prostate_cad.training.segmentation.unet import UNet
from tests.support.glands import create_synthetic_example

TINY_WIDTHS = (8, 8, 8, 8)


def sample_square_batch(rng):
    """Sample a batch with one bright square, labelled as transition zone."""
    square = torch.zeros(1, 1, 2, 16, 16)
    row, column = rng.integers(8, size=2)
    square[..., row : row + 8, column : column + 8] = 1
    fov_mask = torch.ones_like(square)
    return torch.cat([square, fov_mask], 1), torch.cat([1 - square, 0 * square, square, fov_mask], 1)


def test_to_onnx_matches_pytorch_output():
    torch.manual_seed(0)
    unet, inputs = UNet(TINY_WIDTHS), torch.randn(1, 2, 5, 32, 48)
    for _ in range(30):
        unet(inputs)  # Updates the batch norm running statistics.
    logits = unet.eval()(inputs)[0].detach()
    expected_output = torch.cat([logits[:3].softmax(0)[1:], logits[3:].sigmoid()]).numpy()
    assert expected_output.std() > 0.05
    assert to_onnx(unet).predict(inputs[0].numpy()) == pytest.approx(expected_output, abs=5e-3)


def test_train_unet_produces_same_weights_after_resume(tmp_path, monkeypatch):
    def train_network(checkpoint_name, on_step):
        return trainer.train_unet(TINY_WIDTHS, sample_square_batch, 70, 0, tmp_path / checkpoint_name, on_step)

    def interrupt_training(step):
        if step == 65:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "_CHECKPOINT_INTERVAL_STEPS", 20)
    with pytest.raises(KeyboardInterrupt):
        train_network("interrupted.pt", interrupt_training)
    resumed_steps = []
    resumed_unet, uninterrupted_unet = (
        train_network("interrupted.pt", resumed_steps.append),
        train_network("uninterrupted.pt", lambda _: None),
    )
    inputs, target = sample_square_batch(np.random.default_rng(99))
    assert resumed_steps == list(range(61, 71))
    assert torch.equal(resumed_unet(inputs), uninterrupted_unet(inputs))
    assert compute_dice(resumed_unet(inputs)[0, :3].argmax(0).numpy() == 2, target[0, 2].numpy() > 0) > 0.8


def test_sample_segmentation_batch_keeps_labels_aligned_with_image(tmp_path):
    cached_examples = [cache_example(create_synthetic_example(0), tmp_path)]
    dice_scores = []
    for seed in range(6):
        for (contrast, fov_mask), target in zip(
            *sample_segmentation_batch(np.random.default_rng(seed), cached_examples), strict=True
        ):
            dice_scores.append(compute_dice((contrast > 0.5).numpy(), (target[1:3].sum(0) * fov_mask > 0.5).numpy()))
    assert np.median(dice_scores) > 0.7


def test_fit_gland_network_holds_out_each_patient_from_one_member(tmp_path):
    examples = [create_synthetic_example(seed) for seed in range(4)]
    examples[3].patient = examples[0].patient
    progress_titles = set()
    network = fit_gland_network(examples, tmp_path, lambda title, *_: progress_titles.add(title), step_count=1)
    network.save(tmp_path / GlandNetwork.FILE_NAME)
    loaded_network = GlandNetwork.load(tmp_path / GlandNetwork.FILE_NAME)
    assert [len(loaded_network.exclude_patient(example.patient).members) for example in examples] == [1] * 4
    assert {"Loading examples", "Localization network 1 of 3", "Segmentation network 3 of 3"} <= progress_titles


def test_fit_gland_network_rejects_two_patients(tmp_path):
    with pytest.raises(UserError, match="at least 3 patients"):
        fit_gland_network([create_synthetic_example(0), create_synthetic_example(1)], tmp_path)
