"""Whole models: their conversion, and their checkpoints."""
