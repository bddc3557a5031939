"""Cut a long document into overlapping passages."""

from flint_colbert.index.shelf import Span
from flint_colbert.model.tokens import Tokenizer

PIECES, OVERLAP = 176, 48  # so any sentence of up to 48 word pieces is whole in some passage
_SEARCHED = 24  # pieces in which to look for the start of a sentence or a word


def split_passages(tokenizer: Tokenizer, text: str) -> list[Span]:
    most = min(PIECES, tokenizer.room("document", tokenizer.settings.doc_maxlen))
    offsets = tokenizer.offsets(text)
    if len(offsets) <= most:
        return [None]

    def boundary(latest: int) -> int:
        """The best piece to start on, at or a little before `latest`."""
        candidates = range(latest, latest - min(_SEARCHED, most // 6) - 1, -1)
        before = {n: text[offsets[n - 1][1] - 1 : offsets[n][0] + 1] for n in candidates}
        words = [n for n in candidates if any(map(str.isspace, before[n]))]
        return next((n for n in words if before[n][0] in ".!?" or "\n" in before[n]), words[0] if words else latest)

    spans: list[Span] = []
    first = 0
    while first + most < len(offsets):
        end = boundary(first + most)
        spans.append((offsets[first][0], offsets[end - 1][1]))
        first = boundary(end - most * OVERLAP // PIECES)
    return [*spans, (offsets[first][0], offsets[-1][1])]
