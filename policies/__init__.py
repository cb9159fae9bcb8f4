"""Policies that ship with the broker."""
