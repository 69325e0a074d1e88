"""The built-in scheduler: job scripts run as processes of this machine."""
