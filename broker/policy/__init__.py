"""YAML in, a frozen policy out, and the decisions that it makes. No I/O past loading."""
