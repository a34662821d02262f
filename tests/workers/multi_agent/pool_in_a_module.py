"""A mapping function that workers import, so that its strategy does not travel in its pickle."""

from headrace import StrategySpec

POOL = StrategySpec("pool", ["rock", "paper"], [1.0, 0.0])


def seat(agent):
    return "main" if agent == "player_0" else POOL
