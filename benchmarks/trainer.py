"""What clipping and the step take inside Hugging Face's Trainer. The model is distilgpt2's size."""

import argparse
import tempfile
import time
from statistics import median

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import hoststep.trainer
from hoststep._cli import machine, terminal

WARM_UP = 2


class Stopwatch(TrainerCallback):
    """From the end of backward to the end of the optimizer's step."""

    def __init__(self, trainer):
        self.samples = []
        training_step = trainer.training_step

        def then_start(*args, **kwargs):
            loss = training_step(*args, **kwargs)
            self.start = time.perf_counter()
            return loss

        trainer.training_step = then_start
        trainer.add_callback(self)

    def on_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step >= WARM_UP:
            self.samples.append(time.perf_counter() - self.start)


def stock(build):
    return build(max_grad_norm=1.0)


def by_class(build):
    return build((hoststep.AdamW, {"lr": 5e-5, "max_grad_norm": 1.0}), max_grad_norm=0.0)


def attached(build):
    return hoststep.trainer.attach(build(max_grad_norm=1.0))


CONTENDERS = {
    "Trainer's own AdamW": stock,
    "hoststep.AdamW, with Trainer's max_grad_norm=0": by_class,
    "hoststep.trainer.attach": attached,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"layers": 6, "width": 768, "vocabulary": 50257, "rounds": 3, "steps": 6}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=terminal.positive, default=default)
    args = parser.parse_args()
    host = machine.summary()
    machine.share_threads_with_torch(host)

    torch.manual_seed(0)
    sizes = {"n_layer": args.layers, "n_embd": args.width, "vocab_size": args.vocabulary}
    model = GPT2LMHeadModel(GPT2Config(**sizes, n_head=1, bos_token_id=0, eos_token_id=0))
    rows = torch.randint(args.vocabulary, (64, 16))
    samples = {name: [] for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as scratch:

        def build(optimizer=None, *, max_grad_norm):
            arguments = TrainingArguments(
                scratch,
                max_steps=WARM_UP + args.steps,
                per_device_train_batch_size=1,
                max_grad_norm=max_grad_norm,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                use_cpu=True,
            )
            examples = [{"input_ids": row, "labels": row} for row in rows]
            return Trainer(
                model, arguments, train_dataset=examples, optimizer_cls_and_kwargs=optimizer
            )

        for _ in range(args.rounds):
            for name, contender in CONTENDERS.items():
                trainer = contender(build)
                trainer.remove_callback(transformers.PrinterCallback)
                stopwatch = Stopwatch(trainer)
                trainer.train()
                samples[name] += stopwatch.samples
                trainer.optimizer.state.clear()  # A Trainer lasts until the next collection.

    print(f"{machine.headline(host)}; {model.num_parameters():,} fp32 parameters")
    baseline = median(next(iter(samples.values())))
    for name, seconds in samples.items():
        print(f"{name:48} {median(seconds) * 1e3:8.2f} ms {baseline / median(seconds):6.2f}x")


if __name__ == "__main__":
    main()
