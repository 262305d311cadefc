"""Launcher detection, device choice, rendezvous and starting ranks. The names exported here start nothing."""

from commlayer.launch.devices import device_index
from commlayer.launch.launchers import Launch, detect

__all__ = ["Launch", "detect", "device_index"]
