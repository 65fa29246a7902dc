"""A module with the name and the attributes of that package's, which needs no extension."""

import torch

from tests.interop import oracles


class SpatialCorrelationSampler(torch.nn.Module):
    def __init__(self, kernel_size=1, patch_size=1, stride=1, padding=0, dilation=1, dilation_patch=1):
        super().__init__()
        self.kernel_size, self.patch_size, self.stride, self.padding = kernel_size, patch_size, stride, padding
        self.dilation, self.dilation_patch = dilation, dilation_patch

    def forward(self, input1, input2):
        window = self.kernel_size, self.patch_size, self.stride, self.padding
        return oracles.spatial_correlation_sample(input1, input2, *window, self.dilation, self.dilation_patch)
