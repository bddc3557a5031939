"""How rare a word is: in a collection, or read from the vocabulary alone."""

import numpy as np
import torch
from torch import Tensor

_COMMONEST = 0.2
_LETTER_OR_DIGIT = 2.0


def idf(holders: np.ndarray, documents: int) -> np.ndarray:
    """Lucene's IDF, which is bm25s's default, of words that `holders` of the documents have."""
    return np.log1p((documents - holders + 0.5) / (holders + 0.5))


def piece_rarities(vocabulary: dict[str, int], size: int) -> Tensor:
    """A weight for each id. WordPiece and BPE list pieces by falling frequency, so the log of a rank is an IDF."""
    words = [number for piece, number in vocabulary.items() if len(piece) > 1 and not piece.startswith("[")]
    letters = [number for piece, number in vocabulary.items() if len(piece) == 1 and piece.isalnum()]
    rarities = torch.full((size,), _COMMONEST)
    rarities[torch.tensor(words, dtype=torch.long).sort().values] += torch.log1p(torch.arange(len(words)) / 11)
    rarities[letters] = _LETTER_OR_DIGIT
    return rarities
