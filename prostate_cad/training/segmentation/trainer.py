"""Training of one U-Net. An interrupted run resumes and produces identical weights."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from prostate_cad.training.segmentation.unet import UNet

BatchSampler = Callable[[Generator], tuple[Tensor, Tensor]]

_LEARNING_RATE = 0.012
_ADAM_LEARNING_RATE_FACTOR = 0.4
_WEIGHT_DECAY = 0.03
_MOMENTUM = 0.9
_WARM_UP_STEPS = 30
_BATCH_NORM_FREEZE_FRACTION = 0.75
"""The fraction of steps after which batch norm uses running statistics, as at inference: batches are very small."""
_CHECKPOINT_INTERVAL_STEPS = 100
_CLASSIFICATION_WEIGHT = 0.1


def _compute_loss(logits: Tensor, target: Tensor) -> Tensor:
    logits = logits.contiguous()
    log_probs = logits[:, :3].log_softmax(dim=1)
    gland_probs = 1 - log_probs[:, 0].detach().exp()
    voxel_losses = functional.binary_cross_entropy_with_logits(
        logits[:, 3], target[:, 3], gland_probs, reduction="none"
    )
    classification_loss = (voxel_losses.sum((1, 2, 3)) / (gland_probs.sum((1, 2, 3)) + 100)).mean()
    return _compute_segmentation_loss(log_probs, target[:, :3]) + _CLASSIFICATION_WEIGHT * classification_loss


def _compute_segmentation_loss(log_probs: Tensor, target: Tensor) -> Tensor:
    """Return cross-entropy plus soft Dice loss of the gland and each zone, over labelled voxels."""
    label_weights = target.sum(dim=1, keepdim=True)
    cross_entropy = -(target * log_probs).sum() / label_weights.sum().clamp(min=1)
    predicted_zones, target_zones = (log_probs.exp() * label_weights)[:, 1:], target[:, 1:]
    dice_scores = []
    for prediction, ground_truth in (
        (predicted_zones, target_zones),
        (predicted_zones.sum(1, keepdim=True), target_zones.sum(1, keepdim=True)),
    ):
        axes = (0, 2, 3, 4)
        squared_sum = (prediction.square() + ground_truth.square()).sum(axes)
        dice_scores.append((2 * (prediction * ground_truth).sum(axes) + 50) / (squared_sum + 50))
    return cross_entropy + 1 - torch.cat(dice_scores).mean()


@torch.no_grad()
def _apply_muon_update(kernel: Tensor, momentum: Tensor, learning_rate: float) -> None:
    """Apply the Muon update: the momentum with all its singular values set to one.

    PyTorch's Muon does not accept convolution kernels, and uses bfloat16, which most CPUs emulate.
    """
    assert kernel.grad is not None
    momentum.lerp_(kernel.grad, 1 - _MOMENTUM)
    direction = kernel.grad.lerp(momentum, _MOMENTUM).flatten(1)
    direction = direction / (direction.norm() + 1e-12)
    eigenvalues, eigenvectors = torch.linalg.eigh(direction @ direction.T)
    update = (eigenvectors * (eigenvalues.clamp(min=0) + 1e-5).rsqrt()) @ eigenvectors.T @ direction
    kernel.mul_(1 - learning_rate * _WEIGHT_DECAY).sub_(update.view(kernel.shape), alpha=learning_rate)


def train_unet(
    widths: tuple[int, int, int, int],
    sample_batch: BatchSampler,
    step_count: int,
    seed: int,
    checkpoint_path: Path,
    on_step: Callable[[int], None],
) -> UNet:
    torch.manual_seed(seed)
    unet: UNet = UNet(widths).to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    kernels = [parameter for parameter in unet.parameters() if parameter.ndim > 1 and parameter is not unet.head.weight]
    adam = torch.optim.Adam([parameter for parameter in unet.parameters() if parameter.ndim == 1] + [unet.head.weight])
    momenta = [torch.zeros_like(kernel) for kernel in kernels]
    completed_step_count = 0
    if checkpoint_path.exists():
        completed_step_count, weights, adam_state, momenta = torch.load(checkpoint_path, weights_only=True)
        unet.load_state_dict(weights)
        adam.load_state_dict(adam_state)
    for step in range(completed_step_count, step_count):
        unet.train(step < _BATCH_NORM_FREEZE_FRACTION * step_count)
        for layer in unet.modules():
            if isinstance(layer, nn.BatchNorm3d):
                layer.momentum = max(0.02, 1 / (step + 1))
        inputs, target = sample_batch(np.random.default_rng([seed, step]))
        unet.zero_grad()
        torch.autograd.backward(_compute_loss(unet(inputs), target))
        nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        learning_rate = _LEARNING_RATE * min((step + 1) / _WARM_UP_STEPS, 1 - step / step_count)
        for kernel, momentum in zip(kernels, momenta, strict=True):
            _apply_muon_update(kernel, momentum, learning_rate)
        adam.param_groups[0]["lr"] = learning_rate * _ADAM_LEARNING_RATE_FACTOR
        adam.step()
        if (step + 1) % _CHECKPOINT_INTERVAL_STEPS == 0 or step + 1 == step_count:
            temporary_path = checkpoint_path.with_suffix(".partial")
            torch.save((step + 1, unet.state_dict(), adam.state_dict(), momenta), temporary_path)
            temporary_path.replace(checkpoint_path)
        on_step(step + 1)
    return unet.eval()
