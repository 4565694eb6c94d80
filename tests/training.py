"""A quiet, repeatable `Trainer` on a few rows of tokens."""

import torch
import transformers

ROWS = torch.randint(3, 20, (8, 12), generator=torch.Generator().manual_seed(0))


def trainer_for(model, folder, **settings):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_steps": 1}
    steps = {"per_device_train_batch_size": 4, "learning_rate": 1e-2}
    arguments = transformers.TrainingArguments(str(folder), **quiet, **steps, **settings)
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    return transformers.Trainer(model, arguments, train_dataset=data)
