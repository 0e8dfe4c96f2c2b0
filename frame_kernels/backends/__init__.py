"""Turns a plan into a launch. Nothing here knows about stride, dilation or sides."""
