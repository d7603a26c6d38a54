"""The cheapest way to answer many questions with yes or no, where answers cost by themselves and in pairs.

If no pair costs less for disagreeing than for agreeing, that is a minimum cut between the two answers.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping

_YES = object()
_NO = object()
Costs = Mapping[tuple[bool, bool], float]  # by the answers to two questions


class Labelling:
    def __init__(self) -> None:
        self._capacities: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
        self._price_of_yes: dict[Hashable, float] = defaultdict(float)

    def charge(self, question: Hashable, cost: float) -> None:
        """A yes costs so much more than a no."""
        self._price_of_yes[question] += cost

    def charge_pair(self, first: Hashable, second: Hashable, costs: Costs) -> None:
        """If disagreeing is too cheap for a cut, the dearer way to disagree is made dearer still."""
        if first == second:
            self.charge(first, costs[True, True] - costs[False, False])
            return
        if costs[True, False] > costs[False, True]:
            first, second = second, first
            costs = {(b, a): cost for (a, b), cost in costs.items()}
        self.charge(first, costs[True, False] - costs[False, False])
        self.charge(second, costs[True, True] - costs[True, False])
        disagreeing = costs[False, True] + costs[True, False] - costs[False, False] - costs[True, True]
        self._capacities[second][first] += max(disagreeing, 0)

    def cheapest(self) -> set[Hashable]:
        """The questions to answer with yes. Where it makes no difference, the answer is no."""
        capacities = self._capacities
        for question, cost in self._price_of_yes.items():
            if cost > 0:
                capacities[question][_NO] += cost
            else:
                capacities[_YES][question] -= cost
        while _NO in (reached_from := self._search()):
            path = [(reached_from[_NO], _NO)]
            while (head := path[-1][0]) is not _YES:
                path.append((reached_from[head], head))
            flow = min(capacities[tail][head] for tail, head in path)
            for tail, head in path:
                capacities[tail][head] -= flow
                capacities[head][tail] += flow
        return reached_from.keys() - {_YES}

    def _search(self) -> dict[Hashable, Hashable]:
        """Breadth first, from yes along the edges that have room, until it meets no."""
        reached_from: dict[Hashable, Hashable] = {_YES: _YES}
        waiting = deque[Hashable]([_YES])
        while waiting and _NO not in reached_from:
            tail = waiting.popleft()
            for head, room in self._capacities[tail].items():
                if room > 0 and head not in reached_from:
                    reached_from[head] = tail
                    waiting.append(head)
        return reached_from
