"""Geometry, jobs, plans, checks and the plain formula."""
