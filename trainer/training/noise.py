"""The gradient noise scale of McCandlish et al., "An Empirical Model of Large-Batch Training"."""

from typing import NamedTuple

_SMOOTHING = 0.98


class NoiseScale(NamedTuple):
    """Both estimates are unbiased but noisy, so each is smoothed before they are divided."""

    variance: float = 0.0  # of one sequence's gradient
    signal: float = 0.0  # the true gradient's squared norm

    def after(
        self, probe_squared_norm: float, probe_size: int, squared_norm: float, size: int
    ) -> "NoiseScale":
        """Add the squared norms of a probe's mean gradient and of its whole batch's."""
        variance = (probe_squared_norm - squared_norm) / (1 / probe_size - 1 / size)
        signal = (size * squared_norm - probe_size * probe_squared_norm) / (size - probe_size)
        return NoiseScale(_SMOOTHING * self.variance + variance, _SMOOTHING * self.signal + signal)

    @property
    def critical_batch_size(self) -> float | None:
        """The size in sequences, or None while the noise still hides the signal."""
        return self.variance / self.signal if self.variance > 0 and self.signal > 0 else None
