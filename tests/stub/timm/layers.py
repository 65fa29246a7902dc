"""A module with the attributes of timm's `BlurPool2d`, for where timm is not installed."""

from math import comb

import torch
from torch.nn import functional


def binomial_filter(size, channels):
    taps = torch.tensor([comb(size - 1, i) / 2 ** (size - 1) for i in range(size)])
    return taps.outer(taps).repeat(channels or 1, 1, 1, 1)


class BlurPool2d(torch.nn.Module):
    def __init__(self, channels=None, filt_size=3, stride=2, pad_mode="reflect"):
        super().__init__()
        self.channels, self.filt_size, self.stride, self.pad_mode = channels, filt_size, stride, pad_mode
        self.padding = [(filt_size + stride - 2) // 2] * 4
        self.register_buffer("filt", binomial_filter(filt_size, channels), persistent=False)

    def init_non_persistent_buffers(self):
        self.filt.copy_(binomial_filter(self.filt_size, self.channels))

    def forward(self, x):
        weights = self.filt.expand(x.shape[1], -1, -1, -1) if self.channels is None else self.filt
        padded = functional.pad(x, self.padding, self.pad_mode)
        return functional.conv2d(padded, weights, stride=self.stride, groups=x.shape[1])
