"""Queries made from a collection's own text, for when a user has none."""

import random
import re
from collections import Counter
from collections.abc import Sequence

_WORD = re.compile(r"\w[\w'-]*")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+| \| ")
_LONG_SHARE = 0.06
_KEYWORD_SHARE = 0.35


def make_up_queries(texts: Sequence[str], count: int, seed: int = 0) -> list[str]:
    """Up to `count` distinct queries in the shapes that people type: keywords, a sentence, a paragraph."""
    chance = random.Random(seed)
    split = [[sentence for sentence in _SENTENCE_END.split(text[:3000]) if _WORD.search(sentence)] for text in texts]
    split = [sentences for sentences in split if sentences]
    frequency = Counter(word for text in texts for word in set(_WORD.findall(text[:3000].lower())))
    common = max(2.0, len(texts) / 10)
    queries: dict[str, None] = {}
    for attempt in range(3 * count if split else 0):
        sentences, shape = split[attempt % len(split)], chance.random()
        # A title or an opening says what a text is about, as queries do.
        sentence = sentences[0] if chance.random() < 0.3 else chance.choice(sentences)
        if shape < _LONG_SHARE:
            # Mostly about one text, with asides, as a long request is.
            asides = [chance.choice(chance.choice(split)) for _ in range(chance.randint(1, 3))]
            parts = chance.sample(sentences, min(len(sentences), chance.randint(1, 4))) + asides
            query = " ".join(chance.sample(parts, len(parts)))
        elif shape < _LONG_SHARE + _KEYWORD_SHARE:
            telling = [word for word in _WORD.findall(sentence) if frequency[word.lower()] < common and len(word) > 2]
            query = _span(telling, chance.randint(1, 4), chance)
        else:
            query = _span(sentence.split(), chance.randint(5, 18), chance)
        if query:
            queries[query] = None
        if len(queries) == count:
            break
    return list(queries)


def _span(words: list[str], length: int, chance: random.Random) -> str:
    start = chance.randint(0, max(0, len(words) - length))
    return " ".join(words[start : start + length])
