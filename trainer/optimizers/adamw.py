"""AdamW in PyTorch's fused kernel, which divides the gradients as it reads them."""

from collections.abc import Sequence

from trainer.optimizers import Optimizer, ParamGroup, Update


class AdamW(Optimizer):
    name = "adamw"
    moments = ("exp_avg", "exp_avg_sq")
    accesses = 7

    def step(self, groups: Sequence[ParamGroup], update: Update) -> None:
        from torch.optim.adamw import adamw

        for group in groups:
            adamw(
                params=[group.master],
                grads=[group.gradients],
                exp_avgs=[group.moments["exp_avg"]],
                exp_avg_sqs=[group.moments["exp_avg_sq"]],
                max_exp_avg_sqs=[],
                state_steps=[group.master.new_full((), update.earlier)],
                fused=True,
                grad_scale=update.divisor,
                amsgrad=False,
                beta1=self.config.betas[0],
                beta2=self.config.betas[1],
                lr=update.lr,
                weight_decay=self.config.weight_decay * group.decays,
                eps=self.config.eps,
                maximize=False,
            )


OPTIMIZER = AdamW
