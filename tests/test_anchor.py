import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from flint_colbert.model.anchor import pool_anchors
from flint_colbert.model.grouping import pick
from flint_colbert.model.rarity import piece_rarities


def greedy(cosines, weights, vectors):
    picks = []
    for _ in range(vectors):
        others = [n for n in range(len(weights)) if n not in picks]
        picks.append(max(others, key=lambda n: round(float(cosines[[*picks, n]].amax(dim=0) @ weights), 9)))
    return picks


def by_the_definition(tokens, rarities, vectors):
    weights = rarities / (8 * (tokens @ tokens.T - 1)).exp().sum(dim=1) ** 0.75
    apart, rounded = normalize(tokens - 0.7 * tokens.mean(dim=0)).double(), (weights / weights.max() * 1024).ceil()
    cosines = (apart @ apart.T).fill_diagonal_(1)
    groups = cosines[greedy(cosines, rounded.double(), vectors)].argmax(dim=0)
    merged = torch.stack([balanced(tokens[groups == n], weights[groups == n]) for n in range(vectors)])
    return normalize((torch.eye(vectors) + merged @ merged.T / 8).inverse() @ merged)


def balanced(tokens, weights):
    shares = weights
    for _ in range(3):
        shares = (shares * weights * (1.05 - tokens @ normalize(shares @ tokens, dim=0))).sqrt()
    return normalize(shares @ tokens, dim=0)


def test_pooling_is_greedy_facility_location(two_threads):
    torch.manual_seed(0)
    texts = [normalize(torch.randn(length, 16), dim=1) for length in (17, 40, 90)]
    rarities = [0.2 + 7 * torch.rand(len(tokens)) for tokens in texts]
    for pooled, *text in zip(pool_anchors(texts, 16, rarities), texts, rarities, strict=True):
        torch.testing.assert_close(pooled, by_the_definition(*text, 16))


def test_one_odd_token_in_a_very_long_text_keeps_a_vector():
    torch.manual_seed(0)
    topics = normalize(torch.randn(11, 64))
    tokens = normalize(topics[torch.arange(20_000) % 10] + 0.01 * torch.randn(20_000, 64))
    tokens[17_000] = topics[10]
    assert (pool_anchors([tokens], 16)[0] @ topics.T).amax(dim=0).min() > 0.9


def test_a_short_query_alone_gains_from_what_merging_lost():
    torch.manual_seed(0)
    crowded, sparse, short, long = (normalize(torch.randn(length, 128)) for length in (120, 10, 32, 64))
    documents, queries = (
        pool_anchors([crowded, sparse], 32, None, "document"),
        pool_anchors([short, long], 32, None, "query"),
    )
    boosted, plain = torch.stack(documents + queries), torch.stack(pool_anchors([crowded, sparse, short, long], 32))
    torch.testing.assert_close(boosted.norm(dim=-1), torch.ones(4, 32))
    assert (boosted * plain).sum(dim=-1).mean() > 0.95
    gains = (boosted[2:, None] @ boosted[:2].mT - plain[2:, None] @ plain[:2].mT).mean(dim=(2, 3))
    assert gains[0, 0] > 0.03 and gains[0, 1] < -0.03 and gains[1].abs().max() < 0.005


def test_rarity_follows_the_vocabularys_order():
    pieces = ["[CLS]", ",", "7", "the", "##s", "otter"]
    cls, comma, digit, *words = piece_rarities(dict(zip(pieces, range(6), strict=True)), 6).tolist()
    assert cls == comma == words[0] < words[1] < words[2] and digit > comma


def test_a_short_text_repeats_its_vectors():
    tokens = torch.eye(3)
    assert torch.equal(pool_anchors([tokens], 16)[0], tokens.repeat(6, 1)[:16])


def test_copies_of_one_token_still_give_unit_vectors():
    token = normalize(torch.ones(1, 8))
    torch.testing.assert_close(pool_anchors([token.repeat(40, 1)], 16)[0], token.repeat(16, 1))


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(9, 50), st.sampled_from([2, 1 << 18]), st.integers(0, 99))
def test_lazy_picks_are_the_greedy_ones_and_the_earlier_token_wins_a_tie(length, levels, seed):
    torch.manual_seed(seed)
    cosines, weights = torch.randint(-levels, levels, (length, length)), 1 + torch.randint(min(levels, 1024), (length,))
    assert pick(cosines.int().numpy(), weights.int().numpy(), 8).tolist() == greedy(cosines, weights, 8)
