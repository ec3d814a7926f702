"""`stagewise prepare` needs no mesh, so it also runs on a host that could not hold the model."""

from argparse import Namespace

from trainer import console
from trainer.checkpoint.resume import pin_revision
from trainer.config.request import Request
from trainer.data.prepare import open_data, prepare
from trainer.hub.files import fetch_weights
from trainer.training.describe import describe
from trainer.training.preflight import locate


def execute(request: Request, options: Namespace) -> int:
    config = pin_revision(locate(request.compose()))
    model = describe(config)
    prepare(config, model.vocab, show=True)
    if config.model.kind == "hf":
        from trainer.training.notices import model_notices

        fetch_weights(config.model)
        for notice in model_notices(config, model, open_data(config, model.vocab)[0]):
            console.say(notice)
    return 0
