"""A published library of custom operators."""

import os
from unittest import mock

# Its import would have every later child process use the pure-Python protobuf.
with mock.patch.dict(os.environ):
    import onnxruntime_extensions as extensions

LIBRARY_PATH = extensions.get_library_path()
