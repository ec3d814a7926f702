"""Hands a job to its ranks, with no secret in a job script or on the network."""

import json
import os
import secrets

from trainer.config import stored
from trainer.config.keys import Values, build, flatten, values_of
from trainer.config.schema import Config
from trainer.console.redaction import REDACTED
from trainer.errors import InputError

CONFIG_VARIABLE = "STAGEWISE_CONFIG"  # the config without its secrets, on no command line
SECRETS_VARIABLE = "STAGEWISE_HELD_BACK"  # the values of the keys that hold a secret
TOKEN_VARIABLE = "STAGEWISE_JOB_TOKEN"  # rank 0 admits only the ranks that have it


def secret_variables(config: Config) -> dict[str, str]:
    """Return the part of a worker's environment that no file may hold, with a new token."""
    shown = flatten(stored.to_dict(config))
    held_back = {
        key: value for key, value in values_of(config).items() if REDACTED in str(shown[key])
    }
    return {SECRETS_VARIABLE: json.dumps(held_back), TOKEN_VARIABLE: secrets.token_hex(32)}


def take() -> tuple[Config, str]:
    """In a worker: remove the job's config and token from the environment, and return them."""
    shown = stored.loads(os.environ.pop(CONFIG_VARIABLE))
    held_back = json.loads(os.environ.pop(SECRETS_VARIABLE, "{}"))
    return _with_secrets(shown, held_back), os.environ.pop(TOKEN_VARIABLE, "")


def completed(sent: str, own: Config, folder: str) -> str:
    """Return the config that rank 0 has `sent`, with the secrets of this host's `own` config."""
    config = _with_secrets(stored.loads(sent), values_of(own) | {"run.dir": folder})
    return stored.dump(config, redact=False)


def _with_secrets(shown: Config, known: Values) -> Config:
    values = values_of(shown)
    for key in [key for key, value in values.items() if REDACTED in str(value)]:
        if key in known:
            values[key] = known[key]
        elif not key.startswith("launcher."):  # those have done their work
            raise InputError(
                f"{key} holds a secret, which reaches a job through its environment and did not "
                "arrive. Submit the job with launcher=slurm, and with no export in launcher.sbatch."
            )
    return build(values)
