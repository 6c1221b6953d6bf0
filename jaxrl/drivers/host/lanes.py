"""Lanes: threads in which a study's members play side by side, each lane in workers of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import wait

from jaxrl.drivers.threads import Threads
from jaxrl.support.signals import Abandoned, abandonable


class Lanes:
    def __init__(self, count: int) -> None:
        self.count, self.alone = count, threading.Lock()
        self._threads = Threads(count)

    def run(self, work: Callable[[int], None], members: int, kill: Callable[[int], None]) -> None:
        """Call `work` for each member, in lane `member % count`. `kill` ends a lane's workers."""

        def in_turn(lane: int) -> None:
            for member in range(lane, members, self.count):
                work(member)

        if self.count == 1:
            return in_turn(0)
        lanes = [self._threads.submit(in_turn, lane) for lane in range(self.count)]
        try:
            with abandonable():  # Only this thread hears signals.
                while wait(lanes, timeout=0.1).not_done:
                    pass
                for lane in lanes:
                    lane.result()
        except Abandoned:
            while busy := [number for number, lane in enumerate(lanes) if not lane.done()]:
                for number in busy:
                    kill(number)
                wait(lanes, timeout=0.1)
            raise

    def close(self) -> None:
        self._threads.close()
