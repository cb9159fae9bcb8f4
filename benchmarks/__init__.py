"""Measurements, on loopback only. docs/performance.md gives the method and the figures."""
