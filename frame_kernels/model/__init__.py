"""Finds a model's layers and reads their weights."""
