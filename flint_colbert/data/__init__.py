"""Readers for collections, queries, judgments and training examples."""
