"""What a stock `Searcher` needs to run a FLINT index. Its PLAID search stays as it is."""

from collections.abc import Callable
from typing import Any

from colbert.modeling.colbert import ColBERT
from torch import Tensor

from flint_colbert.errors import FlintError
from flint_colbert.plugin.config import FlintConfig
from flint_colbert.plugin.repairs import compile_extensions


def init_searcher(stock: Callable[..., None], self: Any, *arguments: Any, **options: Any) -> None:
    stock(self, *arguments, **options)
    if not isinstance(self.config, FlintConfig):
        compile_extensions()
        return
    if self.config.built is None:
        raise FlintError(
            f"the index {self.index} was built with {self.index_config.checkpoint}, a vector for each token, "
            f"and cannot be searched with {self.checkpoint.name} and a FLINT config"
        )
    self.config.adopt(self.checkpoint.encoder.settings)
    ColBERT.try_load_torch_extensions(self.checkpoint.use_gpu)


def retrieve(stock: Callable[..., Any], self: Any, config: Any, Q: Tensor) -> Any:
    """Stock takes candidates from the first `query_maxlen` vectors, which for us counts tokens."""
    return self.generate_candidates(config, Q) if isinstance(config, FlintConfig) else stock(self, config, Q)
