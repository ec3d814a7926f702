"""Opening the runs that a release stored."""

import hashlib
import json
import shutil
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
WRITTEN_IN = "/tmp/fixture"


def copy_release(release, copy):
    """The copy's stored paths are those that it would have had if written there."""
    shutil.copytree(FIXTURES / release, copy, dirs_exist_ok=True)
    for pattern in ("resolved.yaml", "manifest.json", "adapter_config.json"):
        for file in copy.rglob(pattern):
            file.write_text(file.read_text().replace(WRITTEN_IN, str(copy)))
    for file in copy.rglob("manifest.json"):
        content = json.loads(file.read_text())
        del content["sha256"]
        checksum = hashlib.sha256(json.dumps(content).encode()).hexdigest()
        file.write_text(json.dumps(content | {"sha256": checksum}))
    return copy
