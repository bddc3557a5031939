"""How rare each word piece is, read from the vocabulary alone."""

import torch
from torch import Tensor

_COMMONEST = 0.2
_LETTER_OR_DIGIT = 2.0


def piece_rarities(vocabulary: dict[str, int], size: int) -> Tensor:
    """A weight for each id. WordPiece and BPE list pieces by falling frequency, so the log of a rank is an IDF."""
    words = [number for piece, number in vocabulary.items() if len(piece) > 1 and not piece.startswith("[")]
    letters = [number for piece, number in vocabulary.items() if len(piece) == 1 and piece.isalnum()]
    rarities = torch.full((size,), _COMMONEST)
    rarities[torch.tensor(words, dtype=torch.long).sort().values] += torch.log1p(torch.arange(len(words)) / 11)
    rarities[letters] = _LETTER_OR_DIGIT
    return rarities
