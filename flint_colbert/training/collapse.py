"""Refuse to call a model good when a document's vectors are copies of each other."""

from flint_colbert.errors import FlintError

COLLAPSED_COSINE = 0.99


def require_spread(cosine: float, outcome: str) -> None:
    if not cosine < COLLAPSED_COSINE:
        raise FlintError(
            f"the model has collapsed: the mean cosine among a document's vectors is {cosine:.3f}, "
            f"and a good model's is below {COLLAPSED_COSINE}; {outcome}"
        )
