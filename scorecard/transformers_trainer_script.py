"""An ordinary LoRA fine-tune of distilgpt2, which knows nothing of this package.

It writes a hash of the adapter after each step. ``transformers_trainer_real`` runs it.
"""

import argparse
import hashlib
from pathlib import Path
from pydoc_data.topics import topics as python_manual

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

NAME = "distilbert/distilgpt2"
FAULTS = "nan", "shifted-twice", "end-masked", "reinitialised"
NAN_STEP = 2
LONGEST = 24


def examples(tokenizer):
    """The short sentences of the Python manual, each with an end token."""
    sentences = dict.fromkeys(" ".join(" ".join(python_manual.values()).split()).split(". "))
    rows = tokenizer([f"{text}.{tokenizer.eos_token}" for text in sentences if len(text) < 120])
    return [{"input_ids": ids} for ids in rows["input_ids"] if 8 <= len(ids) <= LONGEST]


def collator(tokenizer, fault):
    def collate(rows):
        batch = tokenizer.pad(rows, return_tensors="pt")
        ids = batch["input_ids"]
        is_padding = batch["attention_mask"] == 0
        if fault == "end-masked":  # As DataCollatorForLanguageModeling does.
            is_padding = ids == tokenizer.pad_token_id
        labels = ids.masked_fill(is_padding, -100)
        if fault == "shifted-twice":  # The model shifts them again.
            labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
        return {**batch, "labels": labels}

    return collate


class Hashes(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        trained = (p.detach().numpy().tobytes() for p in model.parameters() if p.requires_grad)
        with Path(args.output_dir, "hashes.txt").open("a") as file:
            print(hashlib.sha256(b"".join(trained)).hexdigest(), file=file)


def make_trainer(folder, steps, fault=None, callbacks=()):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(NAME)
    if fault == "reinitialised":
        for matrix in (p for p in model.parameters() if p.ndim > 1):
            torch.nn.init.normal_(matrix, std=0.02)
    lora = LoraConfig(r=8, lora_dropout=0.05, target_modules=["c_attn"], fan_in_fan_out=True)
    args = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=2e-4,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=10,
        disable_tqdm=True,
    )
    rows = examples(tokenizer)
    trainer = Trainer(
        get_peft_model(model, lora),
        args,
        data_collator=collator(tokenizer, fault),
        train_dataset=rows[16:],
        eval_dataset=rows[:16],
        callbacks=[Hashes(), *callbacks],
    )
    if fault == "nan":
        model.transformer.h[3].register_forward_hook(
            lambda block, args, output: output / float(trainer.state.global_step != NAN_STEP)
        )
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("steps", type=int)
    parser.add_argument("fault", nargs="?", choices=FAULTS)
    make_trainer(**vars(parser.parse_args())).train()
