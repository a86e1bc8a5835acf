"""Checksums of a matrix's rows. They are exact, so every backend and layout gives the same ones.

A checksum covers up to `SPAN` neighbouring entries. It is the sum of each entry's bits times an odd
key for its column, modulo 2^64. So a change of one entry always shows. The keys look random, so
several changes are very unlikely to cancel.
"""

import torch
from torch import Tensor

SPAN = 2**15
MIXERS, KEY_MASK = (0x2C1B3C6D, 0x297A2D39), 2**30 - 1  # The mixers are arbitrary odd numbers.
_FEWEST, _MOST, _MOST_ON_A_CPU = 2**14, 2**22, 2**19  # entries at a time
_ENTRY_BYTES = 48  # of room for each entry, whose temporaries are int64


def checksums(bits: Tensor, places: Tensor | None, out: Tensor, room: int | None) -> None:
    """See `Backend.checksums`."""
    keys = torch.arange(1, min(bits.shape[1], SPAN) + 1, device=bits.device) * MIXERS[0] & KEY_MASK
    keys = (keys ^ keys >> 15) * MIXERS[1] & KEY_MASK
    keys = 2 * (keys ^ keys >> 15) + 1
    entries = min(max(bits.numel() // 64, _FEWEST), _MOST_ON_A_CPU if bits.is_cpu else _MOST)
    step = max((entries if room is None else min(entries, room // _ENTRY_BYTES)) // len(keys), 1)
    for span, columns in enumerate(bits.split(SPAN, 1)):
        for start in range(0, len(out), step):
            rows = slice(start, start + step)
            words = columns[rows if places is None else places[rows]]
            # The high half is mixed into the low one, or two changed signs would cancel.
            if words.dtype == torch.int64:
                words = (words >> 32).bitwise_and_(2**32 - 1).bitwise_xor_(words)
            torch.sum(words.long().mul_(keys[: words.shape[1]]), 1, out=out[rows, span])
