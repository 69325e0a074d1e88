"""The batch side: plugins, scripts, commands and what is kept on disk. Free of distributed."""
