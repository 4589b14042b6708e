"""TensorRT fails on a cached file that is damaged, or that another version wrote."""

import shutil
from collections.abc import Mapping
from pathlib import Path

_COMPLAINTS = {
    "could not deserialize engine": "trt_engine_cache_path",
    # In a run, and in this case. In lower case, a build has failed.
    "TensorRT EP Failed to Build Engine": "trt_engine_cache_path",
    "could not create timing cache": "trt_timing_cache_path",
}


def discard_damaged(error: Exception, options: Mapping[str, str]) -> bool:
    """Delete the cache that the error blames, and say whether there was one."""
    for complaint, option in _COMPLAINTS.items():
        if complaint in str(error) and option in options:
            # The folder of timings is shared, and may be the user's.
            pattern = "*" if "engine" in option else "TensorrtExecutionProvider_cache_*.timing"
            found = list(Path(options[option]).glob(pattern))
            for path in found:
                shutil.rmtree(path, True) if path.is_dir() else path.unlink(missing_ok=True)
            return bool(found)
    return False
