"""Queries made from a collection's own text, for when a user has none."""

import random
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from flint_colbert.model.rarity import idf

_WORD = re.compile(r"\w[\w'-]*")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+| \| ")
_CHARACTERS = 3000  # of each text
_LONG_SHARE, _SUBJECT_SHARE = 0.04, 0.55
_OPENING_WORDS, _OPENING_WEIGHT = 15, 3
_LONGEST_PHRASE, _GROWTH = 3, 0.55  # the chance that a phrase takes in one more neighbour
_TINY = 1e-9


def make_up_queries(texts: Sequence[str], count: int, seed: int = 0) -> list[str]:
    """Up to `count` distinct queries in the shapes that people type: a subject, a sentence, a paragraph."""
    chance = random.Random(seed)
    texts = [text[:_CHARACTERS] for text in texts if _WORD.search(text[:_CHARACTERS])]
    split = [[sentence for sentence in _SENTENCE_END.split(text) if _WORD.search(sentence)] for text in texts]
    worded = [_WORD.findall(text.lower()) for text in texts]
    rarities = _name_rarities(worded)
    queries: dict[str, None] = {}
    for attempt in range(3 * count if texts else 0):
        sentences, shape = split[attempt % len(texts)], chance.random()
        if shape < _LONG_SHARE:
            # Mostly about one text, with asides, as a long request is.
            asides = [chance.choice(chance.choice(split)) for _ in range(chance.randint(1, 3))]
            parts = chance.sample(sentences, min(len(sentences), chance.randint(1, 4))) + asides
            query = " ".join(chance.sample(parts, len(parts)))
        elif shape < _LONG_SHARE + _SUBJECT_SHARE:
            query = _subject(worded[attempt % len(texts)], rarities, chance)
        else:
            # A title or an opening says what a text is about, as queries do.
            words = (sentences[0] if chance.random() < 0.3 else chance.choice(sentences)).split()
            length = chance.randint(5, 18)
            query = " ".join(words[chance.randint(0, max(0, len(words) - length)) :][:length])
        queries[query] = None
        if len(queries) == count:
            break
    return list(queries)


def _name_rarities(worded: list[list[str]]) -> dict[str, float]:
    """The IDF of each word that could name a subject."""
    holders = Counter(word for words in worded for word in set(words) if len(word) > 2 and word[0].isalpha())
    names = {word: count for word, count in holders.items() if count < len(worded) / 4}
    return dict(zip(names, idf(np.array([*names.values()]), len(worded)).tolist(), strict=True))


def _subject(words: list[str], rarities: dict[str, float], chance: random.Random) -> str:
    """One to three phrases around words that are rare elsewhere, and that this text repeats or opens with."""
    repeats = Counter(words)
    saliences = [repeats[word] * rarities.get(word, 0) ** 2 + _TINY for word in words]
    weights = [value * (_OPENING_WEIGHT if n < _OPENING_WORDS else 1) for n, value in enumerate(saliences)]
    chosen: dict[str, None] = {}
    for first in chance.choices(range(len(words)), weights, k=chance.choices([1, 2, 3], [4, 3, 1])[0]):
        end = first + 1
        while end - first < _LONGEST_PHRASE and chance.random() < _GROWTH:
            before, after = (saliences[n] if 0 <= n < len(words) else 0 for n in (first - 1, end))
            if max(before, after) > _TINY:
                first, end = (first - 1, end) if chance.random() < before / (before + after) else (first, end + 1)
        chosen |= dict.fromkeys(words[first:end])
    return " ".join(chosen)
