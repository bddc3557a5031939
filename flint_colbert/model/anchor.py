"""The training-free pooler: pick the tokens that best cover a text, and merge each with its neighbours."""

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.nn.functional import normalize, one_hot
from torch.nn.utils.rnn import pad_sequence

# Cosines are rounded to whole multiples of 1 / _ONE. Two tokens that cover only each other tie exactly;
# in whole numbers the tie stays exact and the earlier token wins, where in floats rounding would decide.
_ONE = 1 << 20
_FEW = 8  # texts that the CPU picks for in less time than a GPU takes to launch its steps


def pool_anchors(texts: list[Tensor], vectors: int) -> list[Tensor]:
    """Pool each of `texts`, unit token vectors [tokens, dim], to [vectors, dim]."""
    long = [tokens for tokens in texts if len(tokens) > vectors]
    merged = iter(_merge(long, vectors) if long else ())
    return [next(merged) if len(t) > vectors else t[torch.arange(vectors) % len(t)] for t in texts]


def _merge(texts: list[Tensor], vectors: int) -> Tensor:
    tokens = pad_sequence(texts, batch_first=True)
    lengths = torch.tensor([len(text) for text in texts])
    with torch.autocast(tokens.device.type, enabled=False):
        cosines = (tokens.detach() @ tokens.detach().mT).mul_(_ONE).round_().int()
        cosines.diagonal(dim1=1, dim2=2).fill_(_ONE)
        if tokens.is_cpu or len(texts) <= _FEW:
            picks = torch.from_numpy(pick_lazily(cosines.cpu().numpy(), lengths.numpy(), vectors)).to(tokens.device)
        else:
            picks = pick(cosines, lengths.to(tokens.device), vectors)
        groups = cosines.take_along_dim(picks[:, :, None], dim=1).argmax(dim=1)
        # A pick that duplicates an earlier one still heads a group of its own.
        groups.scatter_(1, picks, torch.arange(vectors, device=picks.device).expand_as(picks))
        return normalize(one_hot(groups, vectors).to(tokens.dtype).mT @ tokens, dim=-1)


def pick(cosines: Tensor, lengths: Tensor, vectors: int) -> Tensor:
    """Greedy facility location. cosines: [batch, tokens, tokens]; returns positions [batch, vectors]."""
    padding = torch.arange(cosines.shape[1], device=cosines.device) >= lengths[:, None]
    covered = torch.where(padding, 2 * _ONE, -_ONE).int()[:, None]
    taken, picks = padding.clone(), []
    for _ in range(vectors):
        gains = (cosines - covered).clamp_(min=0).sum(dim=2).masked_fill_(taken, -1)
        best = gains.argmax(dim=1, keepdim=True)
        covered = torch.maximum(covered, cosines.take_along_dim(best[:, :, None], dim=1))
        taken.scatter_(1, best, True)
        picks.append(best)
    return torch.cat(picks, dim=1)


@njit(cache=True, nogil=True)
def pick_lazily(cosines: np.ndarray, lengths: np.ndarray, vectors: int) -> np.ndarray:
    """What `pick` returns. Gains only shrink, so only the leader's needs computing again."""
    picks = np.empty((len(cosines), vectors), np.int64)
    for text in range(len(cosines)):
        length = lengths[text]
        covered = np.full(length, -_ONE, np.int32)
        bounds = np.full(length, 4 * _ONE * length, np.int64)
        computed_at = np.full(length, -1)
        for step in range(vectors):
            while True:
                best = np.argmax(bounds)
                row = cosines[text, best]
                if computed_at[best] == step:
                    break
                gain = 0
                for token in range(length):
                    gain += max(row[token] - covered[token], 0)
                bounds[best], computed_at[best] = gain, step
            for token in range(length):
                covered[token] = max(covered[token], row[token])
            picks[text, step], bounds[best] = best, -1
    return picks
