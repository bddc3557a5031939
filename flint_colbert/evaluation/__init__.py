"""Ranking quality and latency."""
