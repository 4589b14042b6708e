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


def without_files(options: Mapping[str, str]) -> dict[str, str]:
    """For a trial, which no damaged cache may fail, and which should leave nothing behind."""
    filed = ("trt_engine_cache_", "trt_timing_cache_", "trt_dump_")
    return {name: value for name, value in options.items() if not name.startswith(filed)}


def discard_damaged(error: Exception, options: Mapping[str, str]) -> bool:
    """Delete the cache that the error blames, and say whether there was one."""
    for complaint, option in _COMPLAINTS.items():
        if complaint in str(error) and option in options:
            found = list(Path(options[option]).glob("*"))
            if "timing" in option:  # Other GPUs share this folder, and it may be the user's.
                found = [x for x in found if x.suffix == ".timing" and x.name in str(error)]
            for path in found:
                shutil.rmtree(path, True) if path.is_dir() else path.unlink(missing_ok=True)
            return bool(found)
    return False
