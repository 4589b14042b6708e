"""Talks to Arm NN, in whichever process and interpreter has pyarmnn."""

from .network import open_network
from .probing import probe

__all__ = ["open_network", "probe"]
