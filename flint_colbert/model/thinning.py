"""A long query's commonest tokens leave the backbone halfway up, and are not pooled.

By then they have given their neighbours their context, and anchors would give them little weight of their own.
"""

import torch
from torch import Tensor

from flint_colbert.model.bert import LeanBert
from flint_colbert.model.network import Network, run_backbone
from flint_colbert.model.tokens import Tokens

# Chosen on train and dev splits; experiments/precision.py tries other rarities.
LEAST_RARITY = 1.2  # under it lie punctuation and the vocabulary's 19 commonest pieces
FEWEST_LEFT = 64  # a query that would be left with fewer tokens keeps them all
_LEAST_COSINE = 0.95


class Thinner:
    """Called with a batch of queries, returns their token states, and tokens whose `kept` says which have one."""

    def __init__(self, network: Network, backbone: LeanBert) -> None:
        self._network, self._backbone = network, backbone
        self._lasts = network.tokenizer.rarities >= LEAST_RARITY
        self._lasts[network.tokenizer.marks("query")] = True  # much attention rests on them

    def __call__(self, queries: Tokens) -> tuple[Tensor, Tokens]:
        lasting = self._lasting(queries)
        thin = lasting.sum(dim=1) >= FEWEST_LEFT
        whole = iter(() if thin.all() else run_backbone(self._backbone, queries.rows(~thin)).split(1))
        states = [self._states(queries.row(n), some) if thin[n] else next(whole) for n, some in enumerate(lasting)]
        return torch.cat(states), queries._replace(kept=torch.where(thin[:, None], lasting, queries.kept))

    def is_faithful(self, trial: Tokens) -> bool:
        """Whether these weights bear it: the tokens of one query that last hardly change."""
        lasting = self._lasting(trial)[0]
        both = run_backbone(self._backbone, trial), self._states(trial, lasting)
        whole, thinned = (self._network.project(states[0, lasting].float(), "query") for states in both)
        return bool((whole * thinned).sum(dim=1).mean() >= _LEAST_COSINE)

    def _lasting(self, queries: Tokens) -> Tensor:
        return queries.kept & self._lasts[queries.ids]

    def _states(self, query: Tokens, lasting: Tensor) -> Tensor:
        (states,) = self._backbone(query.ids, query.attended, lasting)
        spread: Tensor = states.new_zeros(*query.ids.shape, states.shape[2])
        spread[:, lasting] = states
        return spread
