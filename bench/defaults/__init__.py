"""Trains small tasks without the default penalty and with it."""
