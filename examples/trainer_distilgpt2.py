"""Fine-tunes distilgpt2 with Hugging Face's Trainer, on the text of Python's own help.

pip install transformers accelerate
python examples/trainer_distilgpt2.py
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import hoststep.trainer

MODEL, CONTEXT, HELD_OUT = "distilbert/distilgpt2", 64, 8


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    text = "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    windows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
    examples = [{"input_ids": window, "labels": window} for window in windows]

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=args.steps,
            per_device_train_batch_size=2,
            learning_rate=1e-4,
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        trainer = Trainer(
            model,
            arguments,
            train_dataset=examples[:-HELD_OUT],
            eval_dataset=examples[-HELD_OUT:],
        )
        hoststep.trainer.attach(trainer, hoststep.AdamW, state_dtype=torch.int8)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")


if __name__ == "__main__":
    main()
