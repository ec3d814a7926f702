"""`stagewise prepare` needs no mesh, so it also runs on a host that could not hold the model."""

from argparse import Namespace

from trainer import console
from trainer.backends.backend import backend_of
from trainer.checkpoint.resume import pin_revision
from trainer.config.request import Request
from trainer.data.prepare import prepare
from trainer.hub.files import fetch_weights
from trainer.training.preflight import locate
from trainer.training.reference.scorer import fetch_teacher, scorer_of
from trainer.training.settling import settle_model
from trainer.training.token_tables import settled_lora


def execute(request: Request, options: Namespace) -> int:
    config, model = settle_model(pin_revision(locate(request.compose())))
    prepare(config, model.vocab, show=True)
    if config.model.pretrained:
        fetch_weights(config.model)
        for notice in backend_of(model).notices(config):
            console.say(notice)
    if config.loss.teacher and (teacher := scorer_of(config, model)):
        fetch_teacher(teacher)
    settled_lora(config, model)  # it says which token tables the run will train
    return 0
