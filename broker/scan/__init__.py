"""Finds secrets in bytes: detectors, decoders and a streaming scanner. No I/O."""
