# Installed with jobqueue-core, and removed with it. It lets Client("tls://...") find the keys of
# your own clusters. Any other address is left to Dask, or to a loader that you or your site set.
distributed:
  client:
    security-loader: jobqueue_core.cluster.by_address.load_security
