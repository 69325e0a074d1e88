"""Keeping results when jobs leave."""
