"""What an index remembers of how it was built: the "flint" entry of its metadata.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flint_colbert.errors import FlintError, require_format
from flint_colbert.folders import StrPath
from flint_colbert.model.checkpoint import load_network
from flint_colbert.model.network import Network
from flint_colbert.model.settings import Settings

FORMAT = 1


@dataclass(frozen=True)
class Record:
    checkpoint: str
    fingerprint: str
    settings: Settings
    documents: int
    collection: str  # a digest of the ids and texts
    format: int = FORMAT

    @classmethod
    def parse(cls, metadata: dict[str, Any], folder: Path) -> "Record":
        if "flint" not in metadata:
            raise FlintError(f"{folder} is a token-level index that stock ColBERT built; index its collection again")
        require_format(f"the index {folder}", metadata["flint"].get("format"), FORMAT)
        return cls(**{**metadata["flint"], "settings": Settings(**metadata["flint"]["settings"])})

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
