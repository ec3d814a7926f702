"""The stopwatch on a device that runs behind its host."""

import torch

from trainer.parallel.stopwatch import Stopwatch

MARKS = 5000
LAG = 300  # marks


def test_events_are_read_while_the_device_works_and_never_before_they_pass(monkeypatch):
    device = {"recorded": 0, "passed": 0, "reads": 0}

    class Event:
        def __init__(self, enable_timing):
            self.number = None

        def record(self):
            self.number = device["recorded"] = device["recorded"] + 1
            device["passed"] = max(device["passed"], self.number - LAG)

        def query(self):
            return self.number <= device["passed"]

        def synchronize(self):
            device["passed"] = self.number

        def elapsed_time(self, later):
            assert later.query()
            device["reads"] += 1
            return 1000.0 * (later.number - self.number)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    watch = Stopwatch(torch.device("cuda"))
    for carried_over in 0, 1:
        device["reads"] = 0
        for _ in range(MARKS):
            watch.switch("forward")
        assert device["passed"] == device["recorded"] - LAG
        assert device["reads"] > 0.8 * MARKS
        laps = [(lap.start_s, lap.end_s) for lap in watch.laps()]
        assert laps == [(n, n + 1) for n in range(MARKS + carried_over)]
