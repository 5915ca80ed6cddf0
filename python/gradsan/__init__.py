"""A sanitizer for autograd code."""
