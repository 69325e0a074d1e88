"""The smallest jobqueue plugin."""
