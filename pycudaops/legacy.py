"""`GaussianPoolGPU` and `GaussianPoolCPU`, so that scripts written for neon run after changing the import."""

import math
from typing import Any

from pycudaops.core.hyperparameters import Hyperparameters
from pycudaops.extend import Checker
from pycudaops.layers.gaussian_pool import GaussianPool
from pycudaops.runtime.arrays.neon import view_buffer

__all__ = ["GaussianPoolCPU", "GaussianPoolGPU"]


class _LegacyPool(Hyperparameters):
    def __init__(
        self,
        N: int,
        C: int,
        H: int,
        W: int,
        R: int,
        S: int,
        stride_h: int,
        stride_w: int,
        var_y: float,
        var_x: float,
        mean_y: float,
        mean_x: float,
    ) -> None:
        check = Checker(self)
        self.N, self.C = check.integer("N", N, least=0), check.integer("C", C, least=0)
        self.H, self.W = check.integer("H", H), check.integer("W", W)
        self.R, self.S = check.integer("R", R), check.integer("S", S)
        self.stride_h, self.stride_w = self.str_h, self.str_w = (
            check.integer("stride_h", stride_h),
            check.integer("stride_w", stride_w),
        )
        self.var_y, self.var_x = check.real("var_y", var_y), check.real("var_x", var_x)
        self.mean_y, self.mean_x = check.real("mean_y", mean_y), check.real("mean_x", mean_x)
        for name, var in (("var_y", self.var_y), ("var_x", self.var_x)):
            if not 0 <= var < math.inf:
                raise ValueError(check.complaint(name, var, "finite and not negative"))
        if self.R > self.H or self.S > self.W:
            raise ValueError(check.complaint("(R, S)", (self.R, self.S), f"at most (H, W), {self.H, self.W}"))

        self.K = self.C
        self.P, self.Q = (self.H - self.R) // self.str_h + 1, (self.W - self.S) // self.str_w + 1
        self.dimI, self.dimO = (self.C, self.H, self.W, self.N), (self.C, self.P, self.Q, self.N)
        self._layer = GaussianPool(
            (self.R, self.S),
            (self.str_h, self.str_w),
            sigma=(_sigma(self.var_y), _sigma(self.var_x)),
            mean=(_centred(self.mean_y, self.R), _centred(self.mean_x, self.S)),
            normalize="l2",
            layout="CHWN",
        )

    def fprop(self, I: Any, O: Any, alpha: float = 1.0, beta: float = 0.0) -> Any:
        """Set `O = alpha * pool(I) + beta * O`, and return `O`."""
        owner = type(self).__name__
        x, y = view_buffer(I, self.dimI, owner, "I"), view_buffer(O, self.dimO, owner, "O")
        self._layer.fprop(x, out=y, alpha=alpha, beta=beta, inference=True)
        return O

    def bprop(self, I: Any, O: Any, alpha: float = 1.0, beta: float = 0.0) -> Any:
        """Set `O = alpha * gradient + beta * O` for the incoming error `I`, and return `O`."""
        owner = type(self).__name__
        dy, dx = view_buffer(I, self.dimO, owner, "I"), view_buffer(O, self.dimI, owner, "O")
        self._layer.bprop(dy, out=dx, alpha=alpha, beta=beta)
        return O


def _sigma(inverse_variance: float) -> float:
    return 1 / math.sqrt(inverse_variance) if inverse_variance else math.inf


def _centred(mean: float, window: int) -> float:
    """Return a mean that is relative to `window // 2` as one that is relative to the window's true centre."""
    return mean + window // 2 - (window - 1) / 2


class GaussianPoolGPU(_LegacyPool):
    """Unpadded, `"l2"`-normalised Gaussian pooling of (C, H, W, N) arrays or neon's (C*H*W, N) buffers.

    `var_y` and `var_x` are inverse variances, and may be 0. The means are relative to `(R // 2, S // 2)`.
    """


class GaussianPoolCPU(_LegacyPool):
    """The same as `GaussianPoolGPU`: the arrays decide where either class runs."""
