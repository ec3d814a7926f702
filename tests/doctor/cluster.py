"""A simulated cluster that answers the doctor's orders, with faults that a test plants."""

from dataclasses import dataclass, field

from trainer.config.compose import compose
from trainer.doctor.examination import Answers, Examination
from trainer.training.preflight import preflight

RATES = {"bf16_tflops": 700.0, "fp32_tflops": 50.0, "attention_tflops": 300.0}
RATES |= {"memory_gb_per_s": 3000.0, "kernel_us": 4.0}


@dataclass
class Cluster:
    """Three hosts of two GPUs. `fault(step, rank, arguments, result)` gives the result to send."""

    fault: object = lambda step, rank, arguments, result: result
    hosts: list = field(default_factory=lambda: list("aabbcc"))
    overrides: tuple = ("hardware=h100", "mesh.pp=3", "mesh.dp=2", "mesh.tp=1")

    def examine(self):
        self.config = preflight(compose([*self.overrides]), len(self.hosts))[0]
        return Examination(self.config, self.hosts, self._ask).run()

    def _ask(self, step, arguments, timeout_s, joint):
        answers = Answers()
        for rank, own in arguments.items():
            result = self.fault(step, rank, own, self._sound(step, rank, own))
            if isinstance(result, Exception):
                answers.errors[rank] = str(result)
            elif result in ("stuck", "silent"):
                getattr(answers, result).append(rank)
            else:
                answers.results[rank] = result
        return answers

    def _sound(self, step, rank, arguments):
        if step in ("link", "group"):
            within = len({self.hosts[member] for member in arguments[0]}) == 1
            return (10.0, 350.0, True) if within else (30.0, 45.0, True)
        if step == "transfer":
            return 30.0, 40.0, True, 1.5 + rank / 10
        if step == "exchange":
            return 20.0, 200.0 + rank, True, 0.4
        if step == "reach":
            return [None] * len(arguments[0])
        gpu = {"device": "cuda:0", "name": "NVIDIA H100 80GB HBM3", "uuid": f"GPU-{rank}"}
        return {
            "listen": (f"address-of-{self.hosts[rank]}", 1),
            "versions": {"driver": "580.1"},
            "load": gpu | {"memory_gib": 79.0, "free_memory_gib": 78.0, "visible_gpus": 2},
            "benchmark": RATES,
            "join": "nccl",
        }.get(step)
