"""The network that a training run starts from."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from flint_colbert.model.checkpoint import assign_weights, open_checkpoint
from flint_colbert.model.latent import LatentPooler
from flint_colbert.model.network import Network
from flint_colbert.model.runtime import choose_attention, choose_precision
from flint_colbert.model.settings import WHOLE, default_vectors
from flint_colbert.training.recipe import Recipe


def starting_network(recipe: Recipe, device: torch.device) -> Network:
    """Whatever `recipe.backbone` has is kept: a projection, and a pooler of the kind asked for. The rest is new."""
    architecture, layout = open_checkpoint(recipe.backbone)
    architecture.require_readable("doc_maxlen", recipe.doc_maxlen)
    architecture.require_readable("query_maxlen", recipe.query_maxlen)
    settings, weights = layout.settings, layout.weights
    vectors = recipe.vectors or default_vectors(recipe.pooler)
    if layout.name == "backbone":
        # A masked-language or classification head is not part of the backbone.
        heads = ("backbone.head.", "backbone.decoder.", "backbone.classifier.")
        weights = {name: weight for name, weight in weights.items() if not name.startswith(heads)}
        settings = replace(settings, dim=recipe.dim, doc_projection=recipe.doc_projection)
    if layout.name != "backbone" and settings.pooler == recipe.pooler:
        settings = settings.override(vectors=recipe.vectors)
    else:
        weights = {name: weight for name, weight in weights.items() if not name.startswith("pooler.")}
        changes: dict[str, Any] = {"doc_maxlen": WHOLE}
        if recipe.pooler == "constbert":
            changes = {"positions": recipe.doc_maxlen, "doc_maxlen": recipe.doc_maxlen, "mix_padding": False}
        if recipe.pooler in ("latent", "single"):
            changes |= {"query_expansion": 0, "feed_forward": recipe.feed_forward}  # they never see [MASK]
        settings = replace(settings, pooler=recipe.pooler, vectors=vectors, **changes)
    torch.manual_seed(recipe.seed)
    precision = choose_precision(recipe.precision, architecture, device)
    attention = choose_attention(precision, max(recipe.doc_maxlen, recipe.query_maxlen), device)
    network = Network(architecture, settings, architecture.build(attention, training=True))
    if recipe.sharp_start and isinstance(network.pooler, LatentPooler):
        network.pooler.sharpen()
    fresh = {name: weight for name, weight in network.state_dict().items() if not name.startswith("backbone.")}
    # Copied, because the stored weights are mapped from their file.
    assign_weights(network, fresh | {name: weight.clone() for name, weight in weights.items()}, recipe.backbone)
    if recipe.dropout is not None:
        for module in network.modules():
            if isinstance(module, nn.Dropout):
                module.p = recipe.dropout
    if recipe.recompute:
        backbone: Any = network.backbone
        backbone.gradient_checkpointing_enable({"use_reentrant": False})
    return network.to(device)
