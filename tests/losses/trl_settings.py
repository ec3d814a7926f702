"""The settings under which TRL's trainers take the steps that the tests give Stagewise."""


def clipped_sgd(batch_size, steps, lr, clip):
    return {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": batch_size,
        "max_steps": steps,
        "optim": "sgd",
        "learning_rate": lr,
        "lr_scheduler_type": "constant",
        "max_grad_norm": clip,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
