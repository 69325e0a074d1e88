"""From keywords and the Dask config to checked settings."""
