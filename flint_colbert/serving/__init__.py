"""HTTP, and adapters for other frameworks."""
