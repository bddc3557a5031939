"""Find a checkpoint's files, in a folder or on the hub, and read them without running any of their code."""

import pickle
import zipfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
import ujson
from huggingface_hub import snapshot_download
from huggingface_hub.utils import HFValidationError, tqdm, validate_repo_id
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from flint_colbert.errors import FlintError, first_line
from flint_colbert.folders import StrPath, absolute
from flint_colbert.model.network import Architecture

METADATA = "artifact.metadata"
_BACKBONES = {"bert": "BertConfig", "modernbert": "ModernBertConfig"}
_ARCHITECTURE_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
)


def lasting_name(name: StrPath) -> str:
    """A name that finds the same checkpoint from any working directory."""
    return str(absolute(name)) if absolute(name).is_dir() else str(name)


def locate(name: StrPath) -> Path:
    if absolute(name).is_dir():
        return absolute(name)
    try:
        validate_repo_id(str(name))
    except HFValidationError:
        raise FlintError(f"unknown checkpoint {name}: there is no such folder") from None
    return _download(str(name))


class _Bar(tqdm):
    """Shows only once a download takes a while, so that a cached checkpoint loads in silence."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "delay": 3, "leave": False})


@cache
def _download(name: str) -> Path:
    small = [*_ARCHITECTURE_FILES, METADATA, "modules.json", "*sentence*.json", "*_Dense/*"]
    # One connection serves every file. httpcore2 cannot open further ones under a very long HF_HUB_ETAG_TIMEOUT.
    download = partial(snapshot_download, name, max_workers=1, tqdm_class=_Bar)
    try:
        folder = Path(download(allow_patterns=[*small, "model*.safetensors"]))
        if not any(folder.glob("model*.safetensors")):
            download(allow_patterns=["pytorch_model*.bin"])
    except Exception as error:  # its type depends on the HTTP client of the hub library's version
        raise FlintError(
            f"unknown checkpoint {name}: there is no such folder, and the hub did not give it ({first_line(error)})"
        ) from None
    return folder


def read_json(path: Path) -> Any:
    """A checkpoint's JSON file, or an empty mapping where it has none."""
    try:
        return ujson.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise FlintError(f"{path} is not valid JSON: {error}") from None


def read_weights(folder: Path) -> dict[str, Tensor]:
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not files:
        raise FlintError(f"{folder} is not a checkpoint: it has no model.safetensors or pytorch_model.bin")
    weights: dict[str, Tensor] = {}
    for file in files:
        try:
            if file.suffix == ".bin":
                weights |= torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            else:
                weights |= load_file(file)
        except pickle.UnpicklingError:
            raise FlintError(f"{file} is damaged or holds more than weights, so it is not loaded") from None
        except (SafetensorError, RuntimeError, EOFError) as error:
            raise FlintError(f"{file} is damaged: {first_line(error)}") from None
    return weights


def read_architecture(folder: Path, model_type: str | None = None) -> Architecture:
    stored = read_json(folder / "config.json")
    if not stored:
        raise FlintError(f"{folder} is not a checkpoint: it has no config.json")
    model_type = model_type or stored.get("model_type")
    if model_type not in _BACKBONES:
        raise FlintError(f"{folder} has a {model_type} backbone; FLINT runs on {' and '.join(_BACKBONES)}")
    if not (folder / "tokenizer.json").exists() and not (folder / "vocab.txt").exists():
        raise FlintError(f"{folder} has no tokenizer: neither tokenizer.json nor vocab.txt")
    stored = {key: value for key, value in stored.items() if key not in ("auto_map", "model_type")}
    if model_type == "modernbert":
        stored["reference_compile"] = False  # transformers 4 would compile again for each batch shape
    config = getattr(transformers, _BACKBONES[model_type]).from_dict(stored)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    files = {name: (folder / name).read_bytes() for name in _ARCHITECTURE_FILES if (folder / name).exists()}
    return Architecture(config, tokenizer, files)
