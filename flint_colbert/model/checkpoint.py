"""Load a network from any layout, and save it in ours."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import ujson
from safetensors.torch import save_file
from torch import Tensor, nn

from flint_colbert.errors import FlintError
from flint_colbert.folders import StrPath
from flint_colbert.model.layouts import FORMAT, Layout, read_layout
from flint_colbert.model.network import Architecture, Network
from flint_colbert.model.settings import Settings
from flint_colbert.model.source import METADATA, locate, read_architecture, read_json

# Stock copies each key of a stored config onto its config object, then looks up every name in `assigned`.
# With this as the first key, it raises the message before it can mistake FLINT for a token-level model.
NEEDS_PLUGIN = {
    "assigned": {"This is a FLINT checkpoint or index: install flint-colbert and call flint_colbert.register()": True}
}


def open_checkpoint(name: StrPath) -> tuple[Architecture, Layout]:
    folder = locate(name)
    layout = read_layout(folder)
    # Pinecone's config names a model class of its own, around a plain BERT.
    is_bert = "backbone.embeddings.word_embeddings.weight" in layout.weights and layout.settings.pooler == "constbert"
    return read_architecture(folder, "bert" if is_bert else None), layout


def load_network(name: StrPath, **overrides: Any) -> Network:
    """`overrides` are what `Settings.override` takes."""
    architecture, layout = open_checkpoint(name)
    if layout.name == "backbone":
        raise FlintError(
            f"{name} is a bare backbone with no ColBERT projection; use a ColBERT checkpoint or run flint train"
        )
    settings = layout.settings.override(**overrides)
    if settings.pooler == "tokens":
        settings = settings.override(**{k: v for k, v in layout.token_level.items() if overrides.get(k) is None})
    network = Network(architecture, settings, architecture.build())
    assign_weights(network, layout.weights, name)
    return network.eval()


def mean_pooled(name: StrPath) -> Network:
    """A sentence-transformers model as the single-vector baseline: the mean of its states, with no markers."""
    architecture, layout = open_checkpoint(name)
    width, tokens = architecture.config.hidden_size, read_json(locate(name) / "sentence_bert_config.json")
    lengths: dict[str, Any] = dict.fromkeys(
        ["query_maxlen", "doc_maxlen"], tokens.get("max_seq_length") or architecture.window
    )
    settings = Settings("single", 1, width, query_marker="", doc_marker="", query_expansion=0, **lengths)
    network = Network(architecture, settings, architecture.build())
    assign_weights(network, layout.weights | {"linear.weight": torch.eye(width)}, name)
    return network.eval()


def assign_weights(module: nn.Module, weights: dict[str, Tensor], name: StrPath) -> None:
    """Give `module` exactly these weights. One that is missing, unused or misshapen is an error."""
    wanted = module.state_dict()
    misshapen = {key for key in wanted.keys() & weights.keys() if wanted[key].shape != weights[key].shape}
    for fault, keys in {
        "lacks weights": wanted.keys() - weights.keys(),
        "has weights that nothing uses": weights.keys() - wanted.keys(),
        "has weights of the wrong shape": misshapen,
    }.items():
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            shown = ", ".join(key.removeprefix("backbone.") for key in sorted(keys)[:3])
            raise FlintError(f"the checkpoint {name} {fault}: {shown}{more}")
    module.load_state_dict({key: weight.float() for key, weight in weights.items()}, assign=True)


def write_checkpoint(network: Network, folder: Path) -> None:
    for name, content in network.architecture.files.items():
        (folder / name).write_bytes(content)
    # The backbone keeps Hugging Face's prefix, so that AutoModel can load it from here too.
    prefix = f"{network.backbone.base_model_prefix}."
    weights = {
        prefix + name.removeprefix("backbone.") if name.startswith("backbone.") else name: weight.cpu().contiguous()
        for name, weight in network.state_dict().items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)  # written owner-only
    metadata = {**NEEDS_PLUGIN, "flint": {"format": FORMAT, "settings": asdict(network.settings)}}
    (folder / METADATA).write_text(ujson.dumps(metadata, indent=2) + "\n")
