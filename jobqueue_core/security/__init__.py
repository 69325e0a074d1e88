"""Keys, TLS, and who may read an HTTP port."""
