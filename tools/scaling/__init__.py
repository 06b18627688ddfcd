"""Checks and measures models that are spread over ranks or servers."""
