"""Files that outlast a process: the cache, atomic writes, locks and `.npz`."""
