"""The caller's model: reading it, identifying it by content, and what it takes and gives."""

from hal.model.description import Description
from hal.model.source import Model, ModelSource, read_model

__all__ = ["Description", "Model", "ModelSource", "read_model"]
