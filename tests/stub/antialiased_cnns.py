"""A module with the attributes of antialiased-cnns' `BlurPool`, for where that is not installed."""

import torch

from tests.stub.timm.layers import binomial_filter


class BlurPool(torch.nn.Module):
    def __init__(self, channels, pad_type, filt_size, stride, pad_off):
        super().__init__()
        assert pad_type == "repl"
        self.channels, self.filt_size, self.stride = channels, filt_size, stride
        self.pad = torch.nn.ReplicationPad2d([(filt_size - 1) // 2 + pad_off, filt_size // 2 + pad_off] * 2)
        self.register_buffer("filt", binomial_filter(filt_size, channels))

    def forward(self, inp):
        return torch.nn.functional.conv2d(self.pad(inp), self.filt, stride=self.stride, groups=inp.shape[1])
