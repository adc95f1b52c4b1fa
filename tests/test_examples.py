import re

import pytest

from tests.privacy.fashion_files import write_fashion_files
from tests.privacy.test_examples import write_volumes


def test_flipped_labels_are_found(run_example, tmp_path):
    write_fashion_files(tmp_path, records=1000)
    out = run_example("mislabelled.py", "--data", tmp_path, "--epochs", 3)
    assert "Flipped 50 of 1000" in out
    assert float(re.search(r"gradient norm: +([\d.]+)%", out)[1]) > 90
    assert (tmp_path / "outputs/mislabelled.png").stat().st_size > 1000


@pytest.fixture
def language_model(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(".abc")}, unk_token="."))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".").save_pretrained(tmp_path / "lm")
    sizes = {"vocab_size": 4, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "lm")
    return tmp_path / "lm"


def test_private_lora_learns_from_records_of_any_length(run_example, language_model, tmp_path):
    lines = [" ".join("abcabc"[: 1 + index % 6]) for index in range(300)]
    (tmp_path / "text").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    steps = "--batch-size", 64, "--accumulation", 1, "--epochs", 2
    out = run_example("private_lora.py", "--model", language_model, "--text", "text", *steps)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", out).groups())
    assert "270 for training" in out
    assert after < before
    assert (tmp_path / "outputs/lora/adapter_model.safetensors").exists()
    assert (tmp_path / "outputs/lora/privacy.json").exists()
    with pytest.raises(SystemExit, match="UTF-8"):
        run_example("private_lora.py", "--text", "missing")


def test_private_monai_counts_slices(run_example, tmp_path):
    image, mask = write_volumes(tmp_path)
    out = run_example("private_monai.py", "--image", image, "--mask", mask, "--epochs", 1)
    assert "16 tiles of 8 slices" in out
    assert 7.9 < float(re.search(r"ε = ([\d.]+)", out)[1]) <= 8
