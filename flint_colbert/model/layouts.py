"""Translate each checkpoint layout that people have into our settings and weight names."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flint_colbert.errors import FlintError, require_format
from flint_colbert.folders import StrPath
from flint_colbert.model.settings import PUNCTUATION, Settings
from flint_colbert.model.source import METADATA, locate, read_json, read_weights

FORMAT = 2

_HEAD = ("linear.", "doc_linear.", "pooler.", "perceiver.", "doc_project.")
# Saved beside the backbone by Hugging Face's classes; no forward pass of ColBERT's reads them.
_INERT = re.compile(r"(bert\.)?(pooler\.dense\.|embeddings\.(position|token_type)_ids$)|cls\.")
_AUTHORS_NAMES = {
    "query_latents": "query_latents",
    "doc_latents": "doc_latents",
    "norm_latents_cross.": "latent_norm.",
    "norm_context_cross.": "state_norm.",
    "norm_ff.": "mixed_norm.",
    "ff.0.": "expand.",
    "ff.2.": "contract.",
    "q_proj.": "ask.",
    "k_proj.": "key.",
    "v_proj.": "value.",
    "out_proj.": "output.",
    "cross_attn.out_proj.": "output.",
}


@dataclass
class Layout:
    name: str
    settings: Settings
    weights: dict[str, Tensor]  # under the names of `Network.state_dict`
    token_level: dict[str, Any] = field(default_factory=dict)  # defaults that hold only with vectors="all"


def read_layout(folder: Path) -> Layout:
    """A bare backbone, with no projection, has the layout name "backbone"."""
    weights = {_rename(name): weight for name, weight in read_weights(folder).items() if not _INERT.match(name)}
    metadata = read_json(folder / METADATA)
    metadata = metadata.get("config", metadata)
    if "flint" in metadata:
        require_format(f"the checkpoint {folder}", metadata["flint"].get("format"), FORMAT)
        return Layout("flint-colbert", Settings.stored(metadata["flint"]["settings"]), weights)
    if dense := _dense_folders(folder):
        return _pylate(folder, dense, weights)
    if "linear.weight" not in weights:
        return Layout("backbone", Settings(), weights)
    if "doc_linear.weight" in weights and torch.equal(weights["doc_linear.weight"], weights["linear.weight"]):
        del weights["doc_linear.weight"]
    settings = Settings(
        dim=len(weights["linear.weight"]),
        query_marker=metadata.get("query_token_id", Settings.query_marker),
        doc_marker=metadata.get("doc_token_id", Settings.doc_marker),
        query_expansion=metadata.get("query_maxlen", Settings.query_expansion),
        attend_to_expansion=metadata.get("attend_to_mask_tokens", False),
        skiplist=PUNCTUATION if metadata.get("mask_punctuation", True) else (),
        doc_projection="doc_linear.weight" in weights,
    )
    if metadata.get("model_variant") == "flint" or any(name.startswith("perceiver.") for name in weights):
        return _authors(folder, settings, weights)
    if metadata.get("model_variant") == "constbert" or "doc_project.weight" in weights:
        vectors, positions = _weight(folder, weights, "doc_project.weight").shape
        weights["pooler.weight"] = weights.pop("doc_project.weight")
        shape: dict[str, Any] = {"vectors": vectors, "positions": positions, "doc_maxlen": positions}
        # The FLINT authors' variant zeroes padding; Pinecone's does not.
        settings = replace(settings, pooler="constbert", mix_padding="model_variant" not in metadata, **shape)
        return Layout("constbert", settings, weights)
    return Layout("colbert", settings, weights)


def needs_plugin(name: StrPath) -> bool:
    """Whether stock ColBERT would misread this checkpoint. One that we cannot open is left to stock."""
    try:
        folder = locate(name)
        if "flint" in read_json(folder / METADATA) or _dense_folders(folder):
            return True
        return any(key.startswith(("perceiver.", "doc_project.")) for key in read_weights(folder))
    except FlintError:
        return False


def _rename(name: str) -> str:
    name = re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", name))
    return name if name.startswith(_HEAD) else "backbone." + re.sub(r"^(bert|model|backbone)\.", "", name)


def _weight(folder: Path, weights: dict[str, Tensor], name: str) -> Tensor:
    if name not in weights:
        raise FlintError(f"the checkpoint {folder} lacks the weight {name}")
    return weights[name]


def _authors(folder: Path, settings: Settings, weights: dict[str, Tensor]) -> Layout:
    vectors, width = _weight(folder, weights, "perceiver.doc_latents").shape
    feed_forward = len(_weight(folder, weights, "perceiver.ff.0.weight")) // width
    for kind in ("weight", "bias"):
        if (fused := weights.pop(f"perceiver.cross_attn.in_proj_{kind}", None)) is not None:
            for layer, part in zip(("ask", "key", "value"), fused.chunk(3), strict=True):
                weights[f"pooler.{layer}.{kind}"] = part.clone()
    for theirs, ours in _AUTHORS_NAMES.items():
        for name in [name for name in weights if name.startswith(f"perceiver.{theirs}")]:
            weights[name.replace(f"perceiver.{theirs}", f"pooler.{ours}")] = weights.pop(name)
    expansion = settings.query_expansion if settings.attend_to_expansion else 0
    settings = replace(settings, pooler="latent", vectors=vectors, feed_forward=feed_forward, query_expansion=expansion)
    return Layout("flint-authors", settings, weights)


def _dense_folders(folder: Path) -> list[Path]:
    """PyLate's projection layers. A sentence-transformers model has a pooling module among its own."""
    modules = read_json(folder / "modules.json")
    if not all(module["type"].endswith(("Transformer", "Dense")) for module in modules):
        return []
    return [folder / module["path"] for module in modules if module["type"].endswith("Dense")]


def _pylate(folder: Path, dense: list[Path], weights: dict[str, Tensor]) -> Layout:
    matrix, bias = _dense_layer(dense[0])
    for layer, offset in map(_dense_layer, dense[1:]):
        matrix, bias = layer @ matrix, layer @ bias + offset
    weights["linear.weight"] = matrix
    if bias.any():
        weights["linear.bias"] = bias
    stored = {k: v for k, v in read_json(folder / "config_sentence_transformers.json").items() if v is not None}
    lengths = {"query_maxlen": stored.get("query_length", 32), "doc_maxlen": stored.get("document_length", 180)}
    settings = Settings(
        dim=len(matrix),
        query_marker=stored.get("query_prefix", "[Q] "),
        doc_marker=stored.get("document_prefix", "[D] "),
        query_expansion=lengths["query_maxlen"] if stored.get("do_query_expansion", True) else 0,
        attend_to_expansion=stored.get("attend_to_expansion_tokens", False),
        skiplist=stored.get("skiplist_words", PUNCTUATION),
        projection_bias="linear.bias" in weights,
    )
    return Layout("pylate", settings, weights, token_level=lengths)


def _dense_layer(folder: Path) -> tuple[Tensor, Tensor]:
    """One of PyLate's layers as a matrix and a bias, its residual branch folded in."""
    config = read_json(folder / "config.json")
    if not config.get("activation_function", "Identity").endswith("Identity"):
        raise FlintError(f"{folder} applies {config['activation_function']}; only linear projections are supported")
    weights = {name: weight.float() for name, weight in read_weights(folder).items()}
    matrix = _weight(folder, weights, "linear.weight")
    del weights["linear.weight"]
    bias = weights.pop("linear.bias", torch.zeros(len(matrix)))
    if config.get("use_residual"):
        square = matrix.shape[0] == matrix.shape[1]
        matrix = matrix + (torch.eye(len(matrix)) if square else _weight(folder, weights, "residual.weight"))
        weights.pop("residual.weight", None)
    if weights:
        raise FlintError(f"the checkpoint {folder} has a weight that nothing uses: {next(iter(weights))}")
    return matrix, bias
