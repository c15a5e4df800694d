"""Attention, and the operators that surround it in a transformer."""
