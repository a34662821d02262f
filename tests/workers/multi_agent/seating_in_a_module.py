"""Mapping functions that workers import, each with another way to the name of the rival."""

import functools
import sys
import threading
from dataclasses import dataclass

import numpy as np

RIVAL = "rock"
THIS = sys.modules[__name__]
DICE = np.random.default_rng(0)


def plain(agent):
    return "main" if agent == "player_0" else RIVAL


def helped(agent):
    return plain(agent)


def with_argument(seat, agent):
    return seat(agent)


def through_the_module(agent):
    return THIS.RIVAL


def importing(agent):
    from tests.workers.multi_agent.seating_in_a_module import RIVAL

    return RIVAL


def logged(function):
    @functools.wraps(function)
    def wrapper(agent):
        return function(agent)

    return wrapper


@logged
def decorated(agent):
    return RIVAL


def with_default(agent, rivals=["rock"]):  # noqa: B006
    return rivals[0]


class Base:
    rival = "rock"

    def __call__(self, agent):
        return self.named

    @property
    def named(self):
        return RIVAL


class Seating(Base):
    def seat(self, agent):
        return self.helper()

    @staticmethod
    def helper():
        return RIVAL

    @classmethod
    def of_the_class(cls, agent):
        return cls.rival


@dataclass
class Matchmaker:
    lock: object
    table: dict

    def choose(self):
        with self.lock:
            return self.table["rival"]


MATCHMAKER = Matchmaker(threading.Lock(), {"rival": "rock"})


def locking(agent):
    return MATCHMAKER.choose()


def drawing(agent):
    return str(DICE.integers(10**9))


def play_against(rival):
    global RIVAL
    RIVAL = Base.rival = MATCHMAKER.table["rival"] = with_default.__defaults__[0][0] = rival
