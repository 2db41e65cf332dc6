"""Texts for language models: reading documents, tokenising them, and batching their windows."""
