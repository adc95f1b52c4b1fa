"""Privately fine-tune a Hugging Face language model with LoRA. One record is one line of text."""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import eachgrad as eg

HELD_OUT_SHARE = 0.1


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
    parser.add_argument("--epochs", type=float, default=2, help="passes over the data")
    parser.add_argument("--batch-size", type=int, default=64, help="expected records per step")
    parser.add_argument("--tokens", type=int, default=32, help="longer records are cut here")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    records = python_reference() if arguments.text is None else read_records(arguments.text)
    order = torch.randperm(len(records), generator=torch.Generator().manual_seed(0))
    records = [records[index] for index in order]
    cut = math.ceil(HELD_OUT_SHARE * len(records))
    held_out, train = records[:cut], records[cut:]

    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    transposed = base.config.model_type == "gpt2"  # GPT-2 stores its weights as [in, out].
    lora = LoraConfig(r=4, lora_alpha=16, task_type="CAUSAL_LM", fan_in_fan_out=transposed)
    model = get_peft_model(base, lora)

    def collate(texts: list[str]) -> dict[str, torch.Tensor]:
        options = {"padding": True, "truncation": True, "max_length": arguments.tokens}
        return dict(tokenizer(texts, return_tensors="pt", **options))

    def record_losses(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The mean over each record's own tokens, so that the batch's padding changes nothing."""
        logits = model(**batch).logits
        real = F.pad(batch["attention_mask"][:, 1:], (0, 1))  # The last token predicts nothing.
        following = batch["input_ids"].roll(-1, dims=1)
        losses = F.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none")
        return (losses.view_as(real) * real).sum(1) / real.sum(1).clamp(min=1)

    @torch.no_grad()
    def perplexity() -> float:
        model.eval()
        batches = (held_out[start : start + 16] for start in range(0, len(held_out), 16))
        return float(torch.cat([record_losses(collate(texts)) for texts in batches]).mean().exp())

    trainer = eg.PrivateTrainer(
        model,
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3),
        train,
        record_losses,
        batch_size=arguments.batch_size,
        max_norm=0.1,
        delta=1e-5,
        epochs=arguments.epochs,
        epsilon=arguments.epsilon,
        micro_batch=16,
        collate_fn=collate,
    )
    before = perplexity()
    model.train()
    start = time.process_time()
    trainer.fit()
    seconds = time.process_time() - start
    model.save_pretrained(arguments.output)
    print(f"Records     {len(train)} for training, {len(held_out)} held out and not protected")
    print(f"Perplexity  {before:.1f} before, {perplexity():.1f} after, on the held-out records")
    print(f"Privacy     ε = {trainer.epsilon():.2f} at δ = {trainer.delta:g}, for one record")
    print(f"Training    {trainer.steps} steps in {seconds:.0f} s of CPU time")
    print(f"Adapter     {arguments.output}")


if __name__ == "__main__":
    try:
        main()
    except eg.EachgradError as error:
        raise SystemExit(f"error: {error}") from None
