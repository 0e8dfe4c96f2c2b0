"""Runs a job under autograd, torch.compile, DDP and DTensor."""
