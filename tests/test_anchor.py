import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from flint_colbert.model.anchor import pick, pick_lazily, pool_anchors


def by_the_definition(tokens, vectors):
    cosines, picks = (tokens.double() @ tokens.double().T).fill_diagonal_(1), []
    for _ in range(vectors):
        others = [n for n in range(len(tokens)) if n not in picks]
        picks.append(max(others, key=lambda n: round(float(cosines[[*picks, n]].amax(dim=0).sum()), 9)))
    groups = cosines[picks].argmax(dim=0)
    return normalize(torch.stack([tokens[groups == n].sum(dim=0) for n in range(vectors)]), dim=1)


def test_pooling_is_greedy_facility_location():
    torch.manual_seed(0)
    texts = [normalize(torch.randn(length, 16), dim=1) for length in (17, 40, 90)]
    for pooled, tokens in zip(pool_anchors(texts, 16), texts, strict=True):
        torch.testing.assert_close(pooled, by_the_definition(tokens, 16))


def test_a_short_text_repeats_its_vectors():
    tokens = torch.eye(3)
    assert torch.equal(pool_anchors([tokens], 16)[0], tokens.repeat(6, 1)[:16])


def test_copies_of_one_token_still_give_unit_vectors():
    token = normalize(torch.ones(1, 8))
    torch.testing.assert_close(pool_anchors([token.repeat(40, 1)], 16)[0], token.repeat(16, 1))


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.integers(9, 50), min_size=1, max_size=4), st.sampled_from([2, 1 << 20]), st.integers(0, 99))
def test_the_kernel_picks_what_torch_picks_even_among_ties(lengths, levels, seed):
    shape = (len(lengths), max(lengths), max(lengths))
    cosines = torch.randint(-levels, levels, shape, generator=torch.manual_seed(seed), dtype=torch.int32)
    lengths = torch.tensor(lengths)
    assert pick_lazily(cosines.numpy(), lengths.numpy(), 8).tolist() == pick(cosines, lengths, 8).tolist()
