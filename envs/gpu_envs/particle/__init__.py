"""The multi-agent particle environments, with the rules and numbers of mpe2 1.2."""

from .adversary import SimpleAdversary
from .speaker_listener import SimpleSpeakerListener
from .spread import SimpleSpread
from .tag import SimpleTag

__all__ = ["SimpleAdversary", "SimpleSpeakerListener", "SimpleSpread", "SimpleTag"]
