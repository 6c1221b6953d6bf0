"""Giving each member the machines' samples, on its own axes."""

from collections.abc import Sequence
from typing import Any

from jaxrl.training.member import Member
from jaxrl.training.stopwatch import Stopwatch

Row = dict[str, Any]


class Samples:
    def __init__(self, members: Sequence[Member], stopwatch: Stopwatch) -> None:
        self._members, self._stopwatch = members, stopwatch

    def stamp(self) -> Row:
        steps = [member.position.steps for member in self._members]
        return {"time": self._stopwatch.now(), "step": sum(steps), "steps": steps}

    def write(self, rows: list[Row]) -> None:
        for index, member in enumerate(self._members):
            if not member.concluded:
                member.journal.logbook.add_system(
                    [
                        {key: value for key, value in row.items() if key != "steps"}
                        | {"time": round(member.time(row["time"]), 6), "step": row["steps"][index]}
                        for row in rows
                    ]
                )

    def write_remote(self, rows: list[Row]) -> None:
        """Another process's rows, whose times count from now."""
        if rows:
            now = self.stamp()
            self.write([row | now | {"time": max(now["time"] + row["time"], 0)} for row in rows])
