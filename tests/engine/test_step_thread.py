"""Models take turns on one thread."""

import threading
from types import SimpleNamespace

from tokenleap.engine import step_thread
from tokenleap.engine.step_thread import Stepped, StepThread


def test_models_with_work_get_equal_time_and_an_idle_one_saves_up_none(monkeypatch):
    order, finished = [], threading.Event()
    seconds = {"a": 1, "b": 4}
    monkeypatch.setattr(step_thread, "time", SimpleNamespace(perf_counter=lambda: sum(map(seconds.get, order))))

    class Passes(Stepped):
        def __init__(self, name, count):
            super().__init__(thread)
            self.name, self.left = name, count

        @property
        def busy(self):
            return self.left > 0

        def step(self):
            order.append(self.name)
            self.left -= 1
            if len(order) == 20:
                slow.post(lambda: None)
            if not quick.left and not slow.left:
                finished.set()

        def fail_all(self):
            finished.set()

    thread = StepThread()
    quick, slow = Passes("a", 32), Passes("b", 3)
    quick.post(lambda: None)
    thread.start()
    assert finished.wait(60)
    thread.stop()
    assert "".join(order) == "a" * 20 + "abaaaabaaaabaaa"
