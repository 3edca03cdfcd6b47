"""The tree along which ranks report: each to the first of its eight, each of those to the first of its 64, and so on.

So most ranks have one collector and nothing to collect, the first step stays inside a node of eight, and the root of
16,384 ranks hears from 31.
"""

FAN = 8


def teams_of(rank: int, size: int) -> list[range]:
    """The teams that it is in, the nearest first. A team's first rank collects from the others."""
    teams, step = [], 1
    while step < size and rank % step == 0:
        first = rank - rank % (step * FAN)
        teams.append(range(first, min(size, first + step * FAN), step))
        step *= FAN
    return [team for team in teams if len(team) > 1]


def collector_of(rank: int, size: int) -> int:
    """Returns the rank to which this one reports. Rank 0 has none."""
    return teams_of(rank, size)[-1][0]


def reporting_to(rank: int, size: int) -> list[int]:
    """Returns the ranks that report to this one, in order. Each stands for the ranks up to the next."""
    return [other for team in teams_of(rank, size) if team[0] == rank for other in team[1:]]
