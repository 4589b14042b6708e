"""Comparing two backends or contexts, and finding the node where they part."""
