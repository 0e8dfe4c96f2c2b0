"""A whole model's figures, as a table, JSON or a plot."""
