"""Small stand-ins that learn quickly on frozen features, and then become a network's pooler.

Everything a student learns is linear in the token states, so it can be written back, exactly, as a pooler's weights.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize

from flint_colbert.model.latent import LatentPooler
from flint_colbert.model.network import Network
from flint_colbert.model.settings import SIDES, Side
from flint_colbert.plaid.kmeans import kmeans

_SPARE_DIRECTIONS = 62
_SHARPNESS = 5.4
_RARITY = 0.3  # logits for each unit of a token's IDF
_PROBE_RATE, _PROJECTION_RATE, _GAIN_RATE, _MIXER_RATE = 1.1e-3, 1e-4, 1e-2, 3e-4
_LATENT_SIZE = 1e-5
_SHOWN_SHARE = 0.6  # of a document's tokens, at each step
_POSITIONS = 250  # as in the published ConstBERT

Sample = dict[Side, tuple[Tensor, Tensor]]  # token states [tokens, width], and each token's IDF
# From features [batch, tokens, rank] and which are present, to unit vectors [batch, vectors, dim].
Pooling = Callable[[Tensor, Tensor], Tensor]


class Student(nn.Module):
    def __init__(self, source: Network, vectors: int) -> None:
        super().__init__()
        self.vectors, self._projection = vectors, source.linear.weight.detach().cpu()

    def features(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def glimpse(self, tokens: int, chance: torch.Generator | None = None) -> Tensor:
        """Which of a document's tokens one step of learning is shown."""
        return torch.arange(tokens)

    def rates(self) -> list[tuple[list[nn.Parameter], float]]:
        raise NotImplementedError

    def pooling(self, side: Side) -> Pooling:
        """With the weights as they are now."""
        raise NotImplementedError

    def export(self, source: Network) -> Network:
        raise NotImplementedError


class LatentStudent(Student):
    """The latent block with its heads attending alike, its feed-forward layer silent, and a projection for each side.

    Each latent starts as a probe for one cluster of the collection's token vectors, and prefers rare tokens.
    """

    def __init__(self, source: Network, vectors: int, sample: Sample) -> None:
        super().__init__(source, vectors)
        states = [_standardised(sample[side][0]) for side in SIDES]
        rarities = torch.stack([_regress(some, sample[side][1]) for some, side in zip(states, SIDES, strict=True)])
        self._centre = states[1].mean(dim=0)
        self._whitening = _whitening((states[0].T.cov() + states[1].T.cov()) / 2)
        tokens = (states[1] - self._centre) @ self._projection.T
        self._start = self._projection / tokens.norm(dim=1).mean()
        drawn = torch.multinomial(sample["document"][1].clamp(min=0.01), 500 * vectors, replacement=True)
        clusters = normalize(kmeans(normalize(tokens)[drawn], vectors, 8))
        self._probes = _SHARPNESS * clusters @ self._start + _RARITY * rarities[:, None]
        # A head has room for only so many independent probes: all of them, at V=32 on BERT-base.
        dim, width = self._start.shape
        self._codes = torch.linalg.svd(self._probes.flatten(0, 1)).U[:, : width // source.settings.heads]
        shapes = [(2, vectors, width), (vectors, width), (2, 1, width), (width,)]  # own, and shared in each way
        self.moves = nn.ParameterList(torch.zeros(shape) for shape in shapes)
        self.gains = nn.Parameter(torch.zeros(2, 1, 1))
        self.turns = nn.ParameterList([torch.zeros(2, dim, width), torch.zeros(dim, width)])

    def features(self, states: Tensor) -> Tensor:
        return _standardised(states) - self._centre

    def glimpse(self, tokens: int, chance: torch.Generator | None = None) -> Tensor:
        """Some at random: latents that are shown nearly all of them rank long queries worse."""
        return torch.randperm(tokens, generator=chance)[: math.ceil(_SHOWN_SHARE * tokens)]

    def rates(self) -> list[tuple[list[nn.Parameter], float]]:
        return [(list(self.moves), _PROBE_RATE), (list(self.turns), _PROJECTION_RATE), ([self.gains], _GAIN_RATE)]

    def pooling(self, side: Side) -> Pooling:
        probes, values = self._codes.unflatten(0, (2, -1))[SIDES.index(side)] @ self._keys(), self._values(side)

        def pool(features: Tensor, present: Tensor) -> Tensor:
            logits = (features @ probes.to(features).T).mT + torch.where(present, 0.0, -torch.inf)[:, None]
            weights = logits.softmax(dim=-1).to(features)
            if features.shape[1] < self.vectors:  # project whichever are fewer
                return normalize((weights @ (features @ values.to(features).T)).float(), dim=-1)
            return _unit_vectors(weights @ features, values)

        return pool

    def _keys(self) -> Tensor:
        probes = self._probes * self.gains.exp() + sum(self.moves, torch.zeros(())) @ self._whitening
        return self._codes.T @ probes.flatten(0, 1)

    def _values(self, side: Side) -> Tensor:
        return torch.addmm(self._start, self.turns[0][SIDES.index(side)] + self.turns[1], self._whitening)

    @torch.no_grad()
    def export(self, source: Network) -> Network:
        expansion = source.settings.query_expansion if source.settings.attend_to_expansion else 0
        shape = {"vectors": self.vectors, "query_expansion": expansion, "doc_projection": True}
        network = source.with_new_pooler(pooler="latent", **shape)
        pooler, width, room = network.pooler, len(self._centre), self._codes.shape[1]
        assert isinstance(pooler, LatentPooler)
        size = width // pooler.heads
        # A latent spells its code twice, with opposite signs. It is so faint that its norm only scales it, and that
        # it adds nothing to the result.
        latents = torch.zeros(2 * self.vectors, width)
        latents[:, : 2 * room] = _LATENT_SIZE * torch.cat([self._codes, -self._codes], dim=1)
        reading = torch.eye(room) * (size * pooler.latent_norm.eps) ** 0.5 / _LATENT_SIZE
        pooler.query_latents.copy_(latents[: self.vectors])
        pooler.doc_latents.copy_(latents[self.vectors :])
        for layer in (pooler.ask, pooler.key, pooler.contract, network.linear):
            for weight in layer.parameters():
                weight.zero_()
        pooler.ask.weight.view(pooler.heads, size, width)[:, :room, :room] = reading
        pooler.key.weight.view(pooler.heads, size, width)[:, :room] = self._keys()
        nn.init.eye_(pooler.value.weight)
        pooler.value.bias.copy_(-self._centre)
        nn.init.eye_(pooler.output.weight)
        network.linear.weight.copy_(self._values("query"))
        network.get_parameter("doc_linear.weight").copy_(self._values("document"))
        return network


class MixerStudent(Student):
    """ConstBERT's document side, started as the means of equal stretches. Queries stay the teacher's."""

    def __init__(self, source: Network, vectors: int, sample: Sample) -> None:
        super().__init__(source, vectors)
        # Its features span the projection, then the directions in which the rest of a state varies most.
        covariance, first = sample["document"][0].T.cov(), torch.linalg.qr(self._projection.T).Q
        rest = torch.linalg.svd(first).U[:, first.shape[1] :]
        spare = rest @ torch.linalg.eigh(rest.T @ covariance @ rest).eigenvectors[:, -_SPARE_DIRECTIONS:]
        self.basis = torch.cat([first, spare], dim=1)
        self._whitening = _whitening(self.basis.T @ covariance @ self.basis)
        self._start = self._projection @ self.basis
        self._scale = (sample["document"][0] @ self._projection.T).norm(dim=1).mean()
        positions = min(_POSITIONS, source.architecture.window)
        stretches = torch.arange(positions) * vectors // positions == torch.arange(vectors)[:, None]
        # A little of every position gives a short text's later vectors something to hold.
        self.mix = nn.Parameter(normalize(stretches + 0.002, p=1))
        self.turn = nn.Parameter(torch.zeros_like(self._start))

    def features(self, states: Tensor) -> Tensor:
        return states @ self.basis

    def rates(self) -> list[tuple[list[nn.Parameter], float]]:
        return [([self.mix], _MIXER_RATE), ([self.turn], _PROJECTION_RATE)]

    def pooling(self, side: Side) -> Pooling:
        if side == "query":
            return lambda features, present: _unit_vectors(features, self._start) * present[..., None]
        values, positions = self._values(), self.mix.shape[1]
        return lambda features, _: _unit_vectors(
            self.mix[:, : features.shape[1]].to(features) @ features[:, :positions], values
        )

    def _values(self) -> Tensor:
        return self._start + self.turn @ self._whitening * self._scale

    @torch.no_grad()
    def export(self, source: Network) -> Network:
        positions = self.mix.shape[1]
        shape = {"vectors": self.vectors, "positions": positions, "doc_maxlen": positions}
        network = source.with_new_pooler(pooler="constbert", doc_projection=True, **shape)
        network.get_parameter("pooler.weight").copy_(self.mix)
        network.get_parameter("doc_linear.weight").copy_(self._values() @ self.basis.T)
        return network


def _unit_vectors(features: Tensor, projection: Tensor) -> Tensor:
    return normalize((features @ projection.to(features).T).float(), dim=-1)


def _whitening(covariance: Tensor) -> Tensor:
    """Steps are taken in whitened coordinates, or the faint directions would hardly move."""
    variances, axes = torch.linalg.eigh(covariance)
    whitening: Tensor = (axes * (variances + 0.02 * variances.mean()).rsqrt()) @ axes.T
    return whitening


def _standardised(states: Tensor) -> Tensor:
    return layer_norm(states, states.shape[-1:])


def _regress(states: Tensor, targets: Tensor) -> Tensor:
    """The direction in `states` that best predicts `targets`."""
    joint = torch.cat([states, targets[:, None]], dim=1).T.cov()
    ridge = 1e-3 * joint.diagonal()[:-1].mean() * torch.eye(states.shape[1])
    direction: Tensor = torch.linalg.solve(joint[:-1, :-1] + ridge, joint[:-1, -1])
    return direction
