"""TensorRT fails on a cached file that is damaged, or that another version wrote."""

import re
from collections.abc import Mapping
from pathlib import Path

_COMPLAINTS = {
    "could not deserialize engine": "engine",
    # In a run, and in this case. In lower case, a build has failed.
    "TensorRT EP Failed to Build Engine": "engine",
    "could not create timing cache": "timing",
}


def without_files(options: Mapping[str, str]) -> dict[str, str]:
    """For a trial, which no damaged cache may fail, and which should leave nothing behind."""
    filed = ("trt_engine_cache_", "trt_timing_cache_", "trt_dump_")
    return {name: value for name, value in options.items() if not name.startswith(filed)}


def _blamed(folder: Path, kind: str, error: str) -> list[Path]:
    """An error names the file, or in a run the node that the engine is named after."""
    files = list(folder.glob(f"*.{kind}"))
    node = re.search(r"Name:'(.+?)'", error)
    named = [x for x in files if x.name in error or (node and x.name.startswith(f"{node[1]}_"))]
    # With trt_engine_cache_prefix, engines have other names. Timings may be another GPU's.
    return named if named or kind == "timing" else files


def discard_damaged(error: Exception, options: Mapping[str, str]) -> bool:
    """Delete the cached file that the error blames, and say whether there was one."""
    for complaint, kind in _COMPLAINTS.items():
        if complaint in str(error) and (folder := options.get(f"trt_{kind}_cache_path")):
            found = _blamed(Path(folder), kind, str(error))
            for path in found:
                path.unlink(missing_ok=True)
                path.with_suffix(".profile").unlink(missing_ok=True)  # An engine's shapes.
            return bool(found)
    return False
