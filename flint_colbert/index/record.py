"""What an index remembers of how it was built: the "flint" entry of its metadata.json."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from flint_colbert.errors import FlintError, Unavailable, require_format
from flint_colbert.folders import StrPath
from flint_colbert.model.checkpoint import load_network
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.network import Network
from flint_colbert.model.settings import Settings
from flint_colbert.model.source import lasting_name

FORMAT = 3


@dataclass(frozen=True)
class Record:
    checkpoint: str
    fingerprint: str
    settings: Settings
    documents: int
    collection: str  # a digest of the documents that were built from; empty once they have changed
    passages: bool = False
    hybrid: bool = False
    fields: list[str] = field(default_factory=list)  # of the metadata, in any document that has been here
    retrain_at: int = 0  # the number of rows at which new centroids are due
    files: dict[str, str] = field(default_factory=dict, compare=False)  # each one's digest
    format: int = field(default=FORMAT, compare=False)

    @classmethod
    def parse(cls, metadata: dict[str, Any], folder: Path) -> "Record":
        if "flint" not in metadata:
            raise FlintError(f"{folder} is a token-level index that stock ColBERT built; flint migrate pools it")
        require_format(f"the index {folder}", metadata["flint"].get("format"), FORMAT)
        try:
            stored = {"retrain_at": 2 * metadata["flint"]["documents"], **metadata["flint"]}
            return cls(**{**stored, "settings": Settings.stored(stored["settings"])})
        except (KeyError, TypeError) as error:
            raise Unavailable(f"the index {folder} is damaged: its metadata.json has been altered ({error})") from None

    def fitted(self, encoder: Encoder) -> Encoder:
        """`encoder`, boosting as the index does. Other weights or another budget are an error."""
        if (encoder.fingerprint, encoder.settings.vectors) != (self.fingerprint, self.settings.vectors):
            raise FlintError(
                f"the index was built with {self.checkpoint} at vectors={self.settings.vectors} and cannot be "
                f"used with {encoder.name} at vectors={encoder.settings.vectors}"
            )
        return encoder.boosting(self.settings.boost)

    def load_encoder(
        self, precision: str, checkpoint: StrPath | None = None, device: torch.device | None = None
    ) -> Encoder:
        return Encoder(self.load_network(checkpoint), lasting_name(checkpoint or self.checkpoint), precision, device)

    def load_network(self, checkpoint: StrPath | None = None) -> Network:
        """The network that built the index, from its recorded place or from a copy at `checkpoint`."""
        try:
            network = load_network(checkpoint or self.checkpoint)
        except FlintError as error:
            if checkpoint:
                raise
            raise FlintError(f"cannot load the index's checkpoint, so name a copy of it: {error}") from None
        if (found := network.fingerprint()) != self.fingerprint:
            raise FlintError(
                f"the index was built with {self.checkpoint} (weights {self.fingerprint[:8]}) and cannot be "
                f"searched with {checkpoint or self.checkpoint} (weights {found[:8]})"
            )
        network.configure(self.settings)
        return network
