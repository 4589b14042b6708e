"""Running a model on every input in a folder, here or on a Dask cluster."""

from hal.tools.folders.job import run_folder
from hal.tools.folders.tally import Failure, FolderRun

__all__ = ["Failure", "FolderRun", "run_folder"]
