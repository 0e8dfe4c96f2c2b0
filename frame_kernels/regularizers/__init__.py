"""The penalties that users add to a loss."""
