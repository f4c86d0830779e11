"""Commands built on nanomask.load."""
