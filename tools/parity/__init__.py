"""Holds a running server to Hugging Face transformers."""
