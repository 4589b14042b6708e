"""Talks to MindSpore Lite, in whichever process and interpreter has it. Runs on Python 3.7."""

from .converting import convert
from .network import Network as open_network
from .probing import probe, why_not

__all__ = ["convert", "open_network", "probe", "why_not"]
