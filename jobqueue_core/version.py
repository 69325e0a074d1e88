"""The release. It stands apart so that any part may name it without importing the rest."""

__version__ = "0.2.0"
