"""The loss of one batch of examples, shared out among the processes."""

from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from flint_colbert.data.examples import Example
from flint_colbert.errors import FlintError
from flint_colbert.model.maxsim import maxsim, mean_cosine, stack
from flint_colbert.model.network import Network
from flint_colbert.model.runtime import batch_tokens
from flint_colbert.model.settings import Side
from flint_colbert.training.losses import cross_entropy, divergence, min_max
from flint_colbert.training.recipe import Recipe

# One cosine spans too little for a softmax; MaxSim sums many and takes no temperature.
_SINGLE_VECTOR_SCALE = 20.0


class Objective(nn.Module):
    def __init__(self, network: Network, recipe: Recipe, rank: int = 0, processes: int = 1) -> None:
        super().__init__()
        self.network, self.recipe, self.rank, self.processes = network, recipe, rank, processes

    def forward(self, batch: list[Example], frozen: bool = False) -> dict[str, Tensor]:
        """Every process passes the same `batch`, encodes its share, and gets that share's means."""
        share = len(batch) // self.processes
        first = self.rank * share
        mine = batch[first : first + share]
        ways = min(self.recipe.ways, max(len(example.passages) for example in batch))
        queries = stack(self._encode([example.query for example in mine], "query", frozen), "query")
        vectors = self._encode([text for example in mine for text in _slots(example, ways)], "document", frozen)
        documents, device = stack(vectors, "document"), queries.device
        if self.network.settings.pooler == "single":
            queries = queries * _SINGLE_VECTOR_SCALE
        valid = torch.tensor([[n < len(example.passages) for n in range(ways)] for example in mine], device=device)
        rows = torch.arange(share, device=device)
        with torch.autocast(device.type, enabled=False):
            if self.recipe.in_batch:
                scores = maxsim(queries, self._from_all_processes(documents))
                own = scores.unflatten(1, (-1, ways))[rows, first + rows]
                contest = scores, _rivals(batch, ways)[first : first + share].to(device), (first + rows) * ways
            else:
                own = torch.cat([maxsim(q[None], d) for q, d in zip(queries, documents.split(ways), strict=True)])
                contest = own, valid, torch.zeros_like(rows)
            loss = self._own_loss(own, valid, mine) + (cross_entropy(*contest) if self.recipe.in_batch else 0)
        scores, counted, positives = contest
        place = ((scores >= scores[rows, positives][:, None]) & counted).sum(dim=1).clamp(min=1)
        cosine = mean_cosine(vectors)
        if self.network.settings.pooler in ("latent", "constbert"):
            loss = loss + self.recipe.spread * cosine
        return {"loss": loss, "mrr": (1 / place).mean(), "cosine": cosine}

    def _encode(self, texts: list[str], side: Side, frozen: bool) -> list[Tensor]:
        distinct = list(dict.fromkeys(texts))
        maxlen = self.recipe.query_maxlen if side == "query" else self.recipe.doc_maxlen
        vectors = self.network(distinct, side, batch_tokens(self.network.device), maxlen, frozen)
        encoded = dict(zip(distinct, vectors, strict=True))
        return [encoded[text] for text in texts]

    def _own_loss(self, scores: Tensor, valid: Tensor, examples: list[Example]) -> Tensor:
        """The loss over each query's own passages."""
        loss = scores.new_zeros(())
        if "ce" in self.recipe.loss:
            loss = loss + cross_entropy(scores, valid, scores.new_zeros(len(scores), dtype=torch.long))
        if "kl" in self.recipe.loss:
            teacher = torch.zeros_like(scores)
            for row, example in zip(teacher, examples, strict=True):
                if example.scores is None:
                    raise FlintError(f"{example.where}: loss={self.recipe.loss} needs a teacher's scores")
                row[: len(example.scores)] = row.new_tensor(example.scores[: len(row)])
            loss = loss + divergence(min_max(scores, valid) if self.recipe.min_max else scores, teacher, valid)
        return loss

    def _from_all_processes(self, documents: Tensor) -> Tensor:
        if self.processes == 1:
            return documents
        longest = torch.tensor(documents.shape[1], device=documents.device)
        distributed.all_reduce(longest, distributed.ReduceOp.MAX)
        filling = documents[:, :1].expand(-1, int(longest) - documents.shape[1], -1)
        gathered: Tensor = _Gather.apply(torch.cat([documents, filling], dim=1))
        return gathered


def _slots(example: Example, ways: int) -> list[str]:
    """Exactly `ways` passages: an example with fewer repeats its positive, which is masked later."""
    return (example.passages + example.passages[:1] * ways)[:ways]


def _rivals(batch: list[Example], ways: int) -> Tensor:
    """[queries, passages]: each query's positive, and the others' passages that are not also right for it."""
    numbers: dict[str, int] = {}
    texts = torch.tensor([[numbers.setdefault(text, len(numbers)) for text in _slots(e, ways)] for e in batch])
    queries = torch.tensor([numbers.setdefault(example.query, len(numbers)) for example in batch])
    right = torch.zeros(len(batch), len(numbers), dtype=torch.bool)
    asking, answering = (queries[:, None] == queries).nonzero(as_tuple=True)
    right[asking, texts[answering, 0]] = True
    present = torch.arange(ways) < torch.tensor([len(example.passages) for example in batch])[:, None]
    rivals = ~right[:, texts] & present
    own = torch.arange(len(batch))
    rivals[own, own] = torch.arange(ways) == 0
    return rivals.flatten(1)


class _Gather(torch.autograd.Function):
    """Join every process's tensor, and send each the gradient that all of them found for its part."""

    @staticmethod
    def forward(context: Any, part: Tensor) -> Tensor:
        parts = [torch.empty_like(part) for _ in range(distributed.get_world_size())]
        distributed.all_gather(parts, part.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        total = gradient.contiguous().clone()
        distributed.all_reduce(total)
        return total.chunk(distributed.get_world_size())[distributed.get_rank()]
