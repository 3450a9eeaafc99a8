"""The classic control tasks, with the rules and numbers of Gymnasium."""

from .acrobot import Acrobot
from .cartpole import CartPole, CartPoleNoVelocity
from .mountain_car import MountainCar, MountainCarContinuous
from .pendulum import Pendulum

__all__ = ["Acrobot", "CartPole", "CartPoleNoVelocity", "MountainCar", "MountainCarContinuous", "Pendulum"]
