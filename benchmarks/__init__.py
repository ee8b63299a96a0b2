"""Benchmarks of convergence and of the cost of a step."""
