"""Finds the tokens of a sample that only fill it up. Every array has an entry for each of the sample's tokens."""

import numpy as np


def leading(pads: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Returns where pad tokens stand ahead of all others in their example. `starts` is where each example begins."""
    last_other = np.maximum.accumulate(np.where(pads, -1, np.arange(len(pads))))
    return last_other < starts


def trailing(trained: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Returns where tokens follow the last one with a loss in their example, so that no loss depends on them."""
    length = len(trained)
    next_trained = np.minimum.accumulate(np.where(trained, np.arange(length), length)[::-1])[::-1]
    return np.append(starts, -1)[next_trained] != starts


def starts_after(ends: np.ndarray) -> np.ndarray:
    """Returns each token's position after the last of the `ends` before it, or 0."""
    return np.maximum.accumulate(np.where(np.roll(ends, 1), np.arange(len(ends)), 0))
