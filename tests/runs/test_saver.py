import threading

from jaxrl.runs.writer import Saver


def test_a_stuck_disk_holds_up_nothing_and_only_the_latest_saves_are_kept():
    saver, written = Saver(), []
    stuck, freed = threading.Event(), threading.Event()
    saver.submit("latest", 2, lambda: (stuck.set(), freed.wait(30)))
    assert stuck.wait(30)
    saver.submit("best", 1, lambda: written.append("best"))
    for step in range(100):
        saver.submit("latest", 2, lambda step=step: written.append(step))
    saver.check()
    assert written == []
    freed.set()
    saver.close()
    assert written == ["best", 98, 99]
