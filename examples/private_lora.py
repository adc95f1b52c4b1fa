"""Privately fine-tune a Hugging Face language model with LoRA. One record is one line of text."""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainingArguments,
)

import eachgrad as eg
from eachgrad.integrations.transformers import Trainer

HELD_OUT_SHARE, DELTA = 0.1, 1e-5


def python_reference() -> list[str]:
    """The prose of the language reference that ships with Python, one paragraph per record."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return sorted({text for text in paragraphs if len(text) > 80 and text.endswith(".")})


def read_records(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"error: cannot read {path} ({error}). Give a UTF-8 text file.") from None
    return [line.strip() for line in lines if line.strip()]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="UTF-8; by default Python's language reference")
    parser.add_argument("--output", type=Path, default=Path("outputs/lora"), help="for the adapter")
    parser.add_argument("--epsilon", type=float, default=8.0, help="the privacy budget")
    parser.add_argument("--epochs", type=float, default=0.5, help="passes over the data")
    parser.add_argument("--batch-size", type=int, default=8, help="the most records in a pass")
    parser.add_argument("--accumulation", type=int, default=4, help="such batches in a step")
    parser.add_argument("--tokens", type=int, default=24, help="longer records are cut here")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    records = python_reference() if arguments.text is None else read_records(arguments.text)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    order = torch.randperm(len(records), generator=torch.Generator().manual_seed(0))
    records = [tokenizer(records[n], truncation=True, max_length=arguments.tokens) for n in order]
    cut = math.ceil(HELD_OUT_SHARE * len(records))
    held_out, train = records[:cut], records[cut:]

    base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    transposed = base.config.model_type == "gpt2"  # GPT-2 stores its weights as [in, out].
    lora = LoraConfig(r=4, lora_alpha=16, task_type="CAUSAL_LM", fan_in_fan_out=transposed)
    trainer = Trainer(
        model=get_peft_model(base, lora),
        args=TrainingArguments(
            arguments.output,
            per_device_train_batch_size=arguments.batch_size,
            gradient_accumulation_steps=arguments.accumulation,
            num_train_epochs=arguments.epochs,
            learning_rate=4e-3,
            lr_scheduler_type="constant",
            dataloader_pin_memory=torch.cuda.is_available(),
        ),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=train,
        eval_dataset=held_out,
        privacy={"max_norm": 0.1, "epsilon": arguments.epsilon, "delta": DELTA},
    )
    before = math.exp(trainer.evaluate()["eval_loss"])
    start = time.process_time()
    steps = trainer.train().global_step
    seconds = time.process_time() - start
    after = math.exp(trainer.evaluate()["eval_loss"])
    trainer.save_model()
    print(f"Records     {len(train)} for training, {len(held_out)} held out and not protected")
    print(f"Perplexity  {before:.1f} before, {after:.1f} after, on the held-out records")
    print(f"Privacy     ε = {trainer.epsilon():.2f} at δ = {DELTA:g}, for one record")
    print(f"Training    {steps} steps in {seconds:.0f} s of CPU time")
    print(f"Adapter     {arguments.output}, with its privacy statement in privacy.json")


if __name__ == "__main__":
    try:
        main()
    except eg.EachgradError as error:
        raise SystemExit(f"error: {error}") from None
