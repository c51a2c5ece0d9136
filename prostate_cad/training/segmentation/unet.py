"""The U-Net used for both localization and segmentation of the gland.

The network operates at half the input resolution and predicts 2 x 2 pixels per position, which is
about four times cheaper. Slices are thick, so they are convolved but never pooled.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

OUTPUT_CHANNELS = 4
"""Logits of background, peripheral zone and transition zone, and of the presence of a correctly oriented prostate."""
INPUT_CHANNELS = 2
_IN_PLANE_STRIDE = (1, 2, 2)


def _build_block(in_channels: int, out_channels: int, kernel_depth: int, kernel_width: int = 3) -> nn.Sequential:
    stride = _IN_PLANE_STRIDE if kernel_width == 4 else (1, 1, 1)
    kernel_size = (kernel_depth, kernel_width, kernel_width)
    convolution = nn.Conv3d(in_channels, out_channels, kernel_size, stride, (kernel_depth // 2, 1, 1), bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(out_channels), nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, int, int, int]) -> None:
        super().__init__()
        width_1, width_2, width_3, width_4 = widths
        self.encoders = nn.ModuleList(
            [
                nn.Sequential(
                    *_build_block(INPUT_CHANNELS, width_1, 1, kernel_width=4), *_build_block(width_1, width_1, 1)
                ),
                nn.Sequential(*_build_block(width_1, width_2, 3), *_build_block(width_2, width_2, 1)),
                nn.Sequential(*_build_block(width_2, width_3, 3), *_build_block(width_3, width_3, 1)),
                nn.Sequential(
                    *_build_block(width_3, width_4, 3),
                    *_build_block(width_4, width_4, 3),
                    *_build_block(width_4, width_4, 3),
                ),
            ]
        )
        # 1 x 1 x 1 channel projections. The attribute name is a key in saved checkpoints.
        self.narrowers = nn.ModuleList(
            nn.Conv3d(in_channels, out_channels, 1)
            for in_channels, out_channels in ((width_4, width_3), (width_3, width_2), (width_2, width_1))
        )
        self.decoders = nn.ModuleList(
            [_build_block(width_3, width_3, 3), _build_block(width_2, width_2, 3), _build_block(width_1, width_1, 1)]
        )
        self.head = nn.Conv3d(width_1, 4 * OUTPUT_CHANNELS, (1, 3, 3), padding=(0, 1, 1))

    def forward(self, patches: Tensor) -> Tensor:
        """Return logits with axes (batch, channel, z, y, x)."""
        features = patches.contiguous(memory_format=torch.channels_last_3d)
        skip_tensors: list[Tensor] = []
        for encoder in self.encoders:
            features = encoder(functional.max_pool3d(features, _IN_PLANE_STRIDE) if skip_tensors else features)
            skip_tensors.append(features)
        for projection, decoder, skip_tensor in zip(self.narrowers, self.decoders, skip_tensors[-2::-1], strict=True):
            features = decoder(skip_tensor + functional.interpolate(projection(features), skip_tensor.shape[2:]))
        slice_logits = self.head(features).transpose(1, 2)
        return functional.pixel_shuffle(slice_logits, 2).transpose(1, 2)
