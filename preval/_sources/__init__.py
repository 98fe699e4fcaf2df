"""Sources yield X in blocks. Dense, sparse, on-disk, batched and Dask input differ only here."""
