"""What `flint compare` takes as a system, and how one is written. Imports no torch."""

from dataclasses import dataclass, replace
from typing import Any

from flint_colbert.errors import FlintError, require_choice
from flint_colbert.model.settings import BUDGETS, DEFAULT_CHECKPOINT, Budget

ENGINES = ("ours", "plaid")


@dataclass(frozen=True)
class System:
    name: str
    kind: str = "checkpoint"  # or "bm25", "mean" for a sentence encoder, or the pooler to distil
    checkpoint: str = DEFAULT_CHECKPOINT  # or an existing index
    engine: str = "ours"
    vectors: Budget | None = None
    nbits: int = 2
    query_maxlen: int | None = None
    doc_maxlen: int | None = None
    precision: str = "auto"
    hybrid: bool = False
    passages: bool = False
    minutes: float = 5.0  # of distillation
    ncells: int | None = None  # these three are stock PLAID's
    centroid_score_threshold: float | None = None
    ndocs: int | None = None


READY: dict[str, dict[str, Any]] = {
    "flint": {},
    **{f"flint-{vectors}": {"vectors": vectors} for vectors in BUDGETS},
    "flint-latent": {"kind": "latent"},
    **{f"flint-latent-{vectors}": {"kind": "latent", "vectors": vectors} for vectors in BUDGETS},
    "hybrid": {"hybrid": True},
    "constbert": {"checkpoint": "pinecone/ConstBERT"},
    "constbert-distilled": {"kind": "constbert"},
    "colbertv2": {"vectors": "all", "query_maxlen": 32, "doc_maxlen": 180},
    "colbertv2-whole": {"vectors": "all"},
    "single": {"kind": "mean", "checkpoint": "sentence-transformers/all-MiniLM-L12-v2", "nbits": 8},
    "bm25": {"kind": "bm25"},
}


def _switch(text: str) -> bool:
    return {"": True, "true": True, "false": False}[text.lower()]


_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["checkpoint", "engine", "precision"], str),
    **dict.fromkeys(["nbits", "query_maxlen", "doc_maxlen", "ncells", "ndocs"], int),
    **dict.fromkeys(["minutes", "centroid_score_threshold"], float),
    **dict.fromkeys(["hybrid", "passages"], _switch),
    "vectors": lambda text: "all" if text.lower() == "all" else int(text),
}


def parse_system(written: str, checkpoint: str = DEFAULT_CHECKPOINT, engine: str = "ours") -> System:
    """Read NAME[,SETTING=VALUE...]. The ready-made systems start from `checkpoint`."""
    name, *settings = written.split(",")
    system = System(written, **{"checkpoint": checkpoint, "engine": engine, **READY.get(name, {"checkpoint": name})})
    for setting in settings:
        key, _, value = map(str.strip, setting.partition("="))
        require_choice(f"a setting of {name}", key := key.replace("-", "_"), _SETTINGS)
        try:
            system = replace(system, **{key: _SETTINGS[key](value)})
        except (KeyError, ValueError):
            raise FlintError(f"{written}: {key} cannot be {value!r}") from None
    require_choice("engine", system.engine, ENGINES)
    if system.engine == "plaid" and (system.hybrid or system.passages):
        raise FlintError(f"{written}: stock PLAID has no hybrid search or passages; add engine=ours")
    if system.engine != "plaid" and (system.ncells, system.centroid_score_threshold, system.ndocs) != (None,) * 3:
        raise FlintError(f"{written}: those are stock PLAID's settings; add engine=plaid")
    return system
