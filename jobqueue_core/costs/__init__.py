"""Metering, the budget and the report."""
