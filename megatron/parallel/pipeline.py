"""Follows a step's program (megatron/spec/program.py), and moves tensors between pipeline stages as it says.

A transfer is launched at its place in the program, and waited for only when its tensor is needed.

Traffic: one residual stream per micro-batch, stage boundary and direction.
"""

from collections import deque
from collections.abc import Callable, Sequence

from torch import Tensor

from domino.pending import Pending
from megatron.parallel.mesh import Mesh
from megatron.spec.program import Action, Round, Sum, Task

_SENDS_IN_FLIGHT = 2

Streams = dict[Task, Tensor]
"""Residual streams or their gradients, by the name of the task that takes or has made each."""


def follow(
    program: Sequence[Action],
    mesh: Mesh,
    perform: Callable[[Round, Streams], Streams],
    start_sum: Callable[[Sum], None],
    new_stream: Callable[[], Tensor],
) -> None:
    """`perform(round, received)` returns what other stages need. `new_stream` makes room for one such tensor."""
    pp = mesh.pp
    arriving: dict[Task, Pending] = {}
    leaving: deque[Pending] = deque()
    results: Streams = {}
    for action in program:
        if isinstance(action, Round):
            names = [task.name for task in action.tasks if task.name in arriving]
            results = perform(action, {name: arriving.pop(name).wait() for name in names})
            while len(leaving) >= _SENDS_IN_FLIGHT:
                leaving.popleft().wait()
        elif isinstance(action, Sum):
            start_sum(action)
        else:
            source, target = action.source.stage % pp.size, action.target.stage % pp.size
            channel = mesh.channels[source, target]
            if source == pp.rank:
                leaving.append(channel.send(results.pop(action.source), pp.ranks[target]))
            else:
                arriving[action.target] = channel.receive(new_stream(), pp.ranks[source])
    for pending in leaving:
        pending.wait()
