"""The masks of `lora.dropout` for the library's modules, which may get one document at a time."""

from torch import Tensor

from trainer.errors import InputError
from trainer.nn.batch import Batch


class AdapterDropout:
    """One unit's forward over one microbatch. Each adapter's mask is drawn once for all of it."""

    def __init__(self, batch: Batch, seq_len: int, rate: float) -> None:
        self.rate = rate
        self.tokens = range(0)  # those of the microbatch that the running call has
        self._batch = batch
        self._seq_len = seq_len
        self._masks: dict[str, Tensor] = {}

    def keep_mask(self, name: str, x: Tensor) -> Tensor:
        if x.shape[:-1].numel() != len(self.tokens):
            raise InputError(
                f"lora.dropout={self.rate:g} draws a mask for each token, and the input of {name} "
                "has no row for each. Use lora.dropout=0, or choose lora.targets without it."
            )
        if name not in self._masks:
            whole = self._batch.stream_mask(self._seq_len, x.shape[-1], self.rate, name)
            self._masks[name] = whole.flatten(0, 1)
        return self._masks[name][self.tokens.start : self.tokens.stop].view(x.shape)
