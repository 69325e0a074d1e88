"""What is sent as text and runs in a worker, and what sends it."""
