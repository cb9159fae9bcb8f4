"""Audit records and metrics."""
