"""Games in which two players take turns."""

from .connect_four import ConnectFour
from .poker import KuhnPoker, LeducPoker
from .tic_tac_toe import TicTacToe

__all__ = ["ConnectFour", "KuhnPoker", "LeducPoker", "TicTacToe"]
