"""The gradient noise scale of McCandlish et al., "An Empirical Model of Large-Batch Training"."""

from typing import NamedTuple

_SMOOTHING = 0.98


class NoiseScale(NamedTuple):
    """Both estimates are unbiased but noisy, so each is smoothed before they are divided."""

    variance: float = 0.0  # of one sequence's gradient
    signal: float = 0.0  # the true gradient's squared norm

    def after(self, small: float, small_size: int, big: float, big_size: int) -> "NoiseScale":
        """`small` and `big` are squared norms of mean gradients over so many sequences."""
        variance = (small - big) / (1 / small_size - 1 / big_size)
        signal = (big_size * big - small_size * small) / (big_size - small_size)
        return NoiseScale(_SMOOTHING * self.variance + variance, _SMOOTHING * self.signal + signal)

    @property
    def critical_batch_size(self) -> float | None:
        """The size in sequences, or None while the noise still hides the signal."""
        return self.variance / self.signal if self.variance > 0 and self.signal > 0 else None
