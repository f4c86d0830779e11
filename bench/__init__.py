"""Benchmarks. Every ratio comes from jobs that take turns in one run."""
