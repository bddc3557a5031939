"""Tiny random checkpoints in the layouts that others publish, and texts in their vocabulary."""

import json
import random
import string
import subprocess
import sys

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WIDTH, DIM, WINDOW = 32, 32, 512
ON_GPU = torch.cuda.is_available()
# On a GPU, stock computes in float16.
AS_STOCK = {"atol": 5e-3 if ON_GPU else 1e-5, "rtol": 0, "check_device": False, "check_dtype": not ON_GPU}
WORDS = [f"{a}{b}{c}" for a in "bdfgklmn" for b in "aeiou" for c in "prstvwxz"]
SPECIAL = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
VOCABULARY = ["[PAD]", "[unused0]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[Q] ", "[D] "]
VOCABULARY += [*string.punctuation, *WORDS]
ID = {token: number for number, token in enumerate(VOCABULARY)}


def texts(count, shortest=5, longest=80, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(shortest, longest))) + " ." for _ in range(count)]


def backbone(kind="bert", seed=0):
    torch.manual_seed(seed)
    shape = {"vocab_size": len(VOCABULARY), "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind == "bert":
        model = transformers.BertModel(transformers.BertConfig(**shape, intermediate_size=64))
        model.embeddings.word_embeddings.weight.data *= 5  # so that a word matters more than its place
        return model.eval()
    special = {"pad_token_id": 0, "cls_token_id": 4, "sep_token_id": 5, "bos_token_id": 4, "eos_token_id": 5}
    config = transformers.ModernBertConfig(**shape, **special, intermediate_size=64, local_attention=16)
    config.reference_compile = False
    return transformers.ModernBertModel(config).eval()


def save(folder, model, head, metadata=None, pickled=False, prefix=None):
    """Write `model` and the weights in `head` as a Hugging Face checkpoint."""
    folder.mkdir(parents=True)
    model.config.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordPiece(ID, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 5), ("[CLS]", 4))
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL}))
    prefix = f"{model.base_model_prefix}." if prefix is None else prefix
    weights = {prefix + name: weight for name, weight in model.state_dict().items()} | head
    if pickled:
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    if metadata:
        (folder / "artifact.metadata").write_text(json.dumps(metadata))
    return folder


def colbert(folder, kind="bert", seed=0):
    metadata = {"dim": DIM, "query_maxlen": 32, "doc_maxlen": 180, "nbits": 1}
    return save(folder, backbone(kind, seed), {"linear.weight": torch.randn(DIM, WIDTH)}, metadata)


def states(model, text, marker, pad_to=0, pad="[PAD]", attend_to_padding=False):
    """One text's token states by the book, with no code of the package."""
    ids = [ID[token] for token in ["[CLS]", marker, *text.split(), "[SEP]"]]
    extra = max(0, pad_to - len(ids))
    mask = torch.tensor([[1] * len(ids) + [int(attend_to_padding)] * extra])
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids + [ID[pad]] * extra]), attention_mask=mask)[0][0]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
