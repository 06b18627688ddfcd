"""Holds chat templates and tokenizers to transformers."""
