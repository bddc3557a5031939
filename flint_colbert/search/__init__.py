"""The scorer: a plain torch reference and CPU kernels."""
