"""The runtime's module, imported with its log level set."""

import os

# Read at import: 1 logs each step, and 3 only errors.
os.environ["GLOG_v"] = "1" if os.environ.get("HAL_VERBOSE") == "1" else "3"  # noqa: SIM112

import mindspore_lite as lite

__all__ = ["lite"]
