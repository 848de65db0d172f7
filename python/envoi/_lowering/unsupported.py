"""The error that a handler raises."""


class Unsupported(Exception):
    """Why one node cannot be lowered."""
