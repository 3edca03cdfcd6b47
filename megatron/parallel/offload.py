"""A rank's activation offload: what moves in each of its stages, and the host memory of each slot."""

from collections import Counter, defaultdict

from domino.host import Host
from domino.offload import HostSpace, Offload
from megatron.config import Config
from megatron.parallel.mesh import Mesh
from megatron.planner.offload import host_slots, offloaded
from megatron.planner.rank import RankPlan
from megatron.spec.program import Schedule, Task


class Offloading:
    """Each slot starts with the memory that the plan gives it. An eager pass that stores more adds to it."""

    def __init__(self, config: Config, mesh: Mesh, schedule: Schedule) -> None:
        rank = RankPlan.all_of(config, mesh.layout, [mesh.pp.rank], gpu=mesh.device.type != "cpu")[0]
        self._device, self._least = mesh.device, config.offload.min_offloaded_tensor_size
        self._host = host = Host(mesh.link, mesh.device)
        self._moving = {
            mesh.pp.rank + chunk * mesh.pp.size: {unit: set(moved) for unit, moved in enumerate(units) if moved}
            for chunk, units in enumerate(offloaded(rank, rank.workload))
        }
        self.spaces: dict[int, HostSpace] = defaultdict(lambda: HostSpace(host, mesh.device))  # by slot
        self._most = Counter[int]()  # bytes that a forward has moved, by stage
        for slot, size in host_slots(rank, schedule).items():
            self.spaces[slot].grow_to(round(size))

    def open(self, forward: Task, slices: int) -> Offload | None:
        """Returns the offload of a forward pass, or None if nothing moves in its stage."""
        if not (moving := self._moving[forward.stage]):
            return None
        return Offload(self._host, self.spaces[forward.slot], self._device, moving, self._least / slices)

    def note(self, forward: Task, offload: Offload) -> None:
        self._most[forward.stage] = max(self._most[forward.stage], offload.used)

    def reserve(self, task: Task) -> None:
        """Gives a task's slot room for the most that its stage has moved so far. A capture cannot pin memory."""
        self.spaces[task.slot].grow_to(self._most[task.stage])
