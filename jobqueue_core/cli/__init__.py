"""The ``jobqueue`` command. Only the commands that need distributed import it."""
