"""Poolers, the encoder and checkpoint formats."""
