"""The doctor's flags, written as the one word that launchers hand to the ranks."""

from dataclasses import dataclass

REPORT_FILE = "doctor.json"
DEFAULT_TIMEOUT_S = 30


@dataclass(frozen=True)
class DoctorTask:
    as_json: bool = False
    save: str = ""  # the absolute path of the hardware preset, if one is wanted

    def __str__(self) -> str:
        name = "doctor-json" if self.as_json else "doctor"
        return f"{name}:{self.save}" if self.save else name

    @classmethod
    def parse(cls, task: str) -> "DoctorTask | None":
        """Returns None for the task of another command."""
        name, _, save = task.partition(":")
        return cls(name == "doctor-json", save) if name in ("doctor", "doctor-json") else None
