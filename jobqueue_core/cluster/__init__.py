"""The Dask side: the Cluster subclass, and all that touches the Dask scheduler."""
