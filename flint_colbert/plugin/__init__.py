"""What lets stock colbert-ai run FLINT."""

# First, because a patched colbert calls `register` as it loads, which needs our modules not to be half imported.
import colbert  # noqa: F401
