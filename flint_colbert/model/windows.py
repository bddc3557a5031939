"""Texts that are longer than the backbone's window: read a window at a time, and pooled as one."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np
from torch import Tensor

from flint_colbert.model.network import Network, Reading
from flint_colbert.model.settings import Side
from flint_colbert.model.tokens import Tokens

_CONTEXT = 64  # pieces of the window before, which a window reads again and does not count
_PIECES_AT_ONCE = 1 << 16


def encode_in_windows(
    network: Network, run: Callable[[Tokens], tuple[Tensor, Tokens]], texts: list[np.ndarray], side: Side, budget: int
) -> Iterator[Tensor]:
    """Yield [vectors, dim] for each of `texts`, which are word pieces. `run` runs the backbone."""
    room = network.tokenizer.room(side)
    context = min(_CONTEXT, room // 4)

    def read(tokens: Tokens, skip: int) -> list[Reading]:
        states, tokens = run(tokens)
        counted = Tokens(*(tensor[:, skip:] for tensor in tokens))
        return [network.read(one[None, skip:].float(), counted.row(n), side) for n, one in enumerate(states)]

    for group in _groups(texts):
        later = [[text[n - context :][:room] for n in range(room, len(text), room - context)] for text in group]
        firsts = network.map_batches(partial(read, skip=0), [text[:room] for text in group], side, budget)
        skip, windows = len(network.tokenizer.head(side)) + context, [window for some in later for window in some]
        rest = iter(network.map_batches(partial(read, skip=skip), windows, side, budget))
        for first, some in zip(firsts, later, strict=True):
            yield network.pool_readings([first, *islice(rest, len(some))], side)


def _groups(texts: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Enough texts to fill a GPU's batches, and few enough that memory does not grow with their number."""
    group: list[np.ndarray] = []
    for text in texts:
        group.append(text)
        if sum(map(len, group)) >= _PIECES_AT_ONCE:
            yield group
            group = []
    if group:
        yield group
