"""Holds the metrics and the traces to the programs that read them."""
