"""What calibration keeps of an activation."""

import torch

from envoi._core import InputError

#: Rounding errors are estimated on about so many rows, which all batches share.
_SAMPLED_ROWS = 2048
_FEWEST_ROWS_OF_A_BATCH = 8


class Statistics:
    """A row is the channels of one token or pixel."""

    def __init__(self, name: str, channel_axis: int, batches: int) -> None:
        self._name = name
        self._channel_axis = channel_axis
        self._share = max(_SAMPLED_ROWS // batches, _FEWEST_ROWS_OF_A_BATCH)
        self._generator = torch.Generator().manual_seed(0)
        self._lows: list[torch.Tensor] = []
        self._highs: list[torch.Tensor] = []
        self._samples: list[torch.Tensor] = []

    def observe(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel() == 0:
            return x
        rows = x.movedim(self._channel_axis, -1).reshape(-1, x.shape[self._channel_axis]).cpu()
        self._lows.append(rows.amin(0))
        self._highs.append(rows.amax(0))
        if not (self._lows[-1].isfinite().all() and self._highs[-1].isfinite().all()):
            raise InputError(f"calibration gives {self._name} an input that is infinite or NaN")
        self._samples.append(
            rows[torch.randperm(len(rows), generator=self._generator)[: self._share]]
        )
        return x

    def is_empty(self) -> bool:
        return not self._samples

    def ranges(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The least and the most of each channel, with 0 between them."""
        low, high = torch.stack(self._lows).amin(0), torch.stack(self._highs).amax(0)
        return low.clamp(max=0), high.clamp(min=0)

    def samples(self) -> torch.Tensor:
        return torch.cat(self._samples)
