"""What tasks need, and who is to blame when a worker dies."""
