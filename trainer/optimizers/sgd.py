"""SGD in PyTorch's fused kernel, which divides the gradients as it reads them."""

from collections.abc import Sequence

from trainer.config.schema import OptimConfig
from trainer.optimizers import Optimizer, ParamGroup, Update


class SGD(Optimizer):
    accesses = 3

    def __init__(self, config: OptimConfig) -> None:
        super().__init__(config)
        self._momentum = config.betas[0]
        self.name = "sgd with momentum" if self._momentum else "sgd"
        self.moments = ("momentum_buffer",) if self._momentum else ()

    def step(self, groups: Sequence[ParamGroup], update: Update) -> None:
        from torch.optim.sgd import sgd

        for group in groups:
            sgd(
                params=[group.master],
                d_p_list=[group.gradients],
                momentum_buffer_list=[*group.moments.values()],
                fused=True,
                grad_scale=update.divisor,
                weight_decay=self.config.weight_decay * group.decays,
                momentum=self._momentum,
                lr=update.lr,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )


OPTIMIZER = SGD
