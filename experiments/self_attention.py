"""The paper's ablation: does self-attention after the pooler make a document's vectors collapse?

python experiments/self_attention.py [--backbone B] [--steps N] [--lr RATE]
"""

import argparse
from dataclasses import replace

from common import row
from torch import nn
from trained_models import MINILM, pairs

from flint_colbert.data.examples import open_examples
from flint_colbert.model.runtime import choose_device
from flint_colbert.training.start import starting_network
from flint_colbert.training.trainer import Trainer

# With no loss on the spread, as in the paper.
RECIPE = replace(MINILM, steps=80, spread=0.0, held_out=192)


class WithSelfAttention(nn.Module):
    def __init__(self, pooler):
        super().__init__()
        width = pooler.doc_latents.shape[1]
        self.pooler = pooler
        self.block = nn.TransformerEncoderLayer(
            width, pooler.heads, pooler.expand.out_features, 0.0, "gelu", batch_first=True, norm_first=True
        )

    def forward(self, states, attended, side):
        return self.block(self.pooler(states, attended, side))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default=RECIPE.backbone)
    parser.add_argument("--steps", type=int, default=RECIPE.steps)
    parser.add_argument("--lr", type=float, default=RECIPE.lr)
    given, examples = vars(parser.parse_args()), open_examples(pairs())
    row("start", "after the pooler", "mean cosine before", "after", "held-out MRR")
    for sharp in (False, True):
        for attends in (False, True):
            recipe = replace(RECIPE, sharp_start=sharp, **given)
            network = starting_network(recipe, choose_device(None))
            if attends:
                network.pooler = WithSelfAttention(network.pooler).to(network.device)
            trainer = Trainer(network, examples, recipe)
            before = trainer.validate()
            list(trainer.run())
            after = trainer.validate()
            labels = "sharp" if sharp else "random", "self-attention" if attends else "nothing"
            row(*labels, before["cosine"], after["cosine"], after["mrr"])
