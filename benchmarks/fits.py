"""The largest size of Qwen2.5 that each way of training fits in a GPU, by the scripts' own estimate. It needs no GPU.

python benchmarks/fits.py
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import tokenizers
import transformers
import tyro

from plainrlhf import data, models, parallel

GPU_SIZES = (16, 24, 80)  # in GB, of which a gigabyte is taken to go to CUDA itself
_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_SHAPES = {
    "0.5B": (896, 4864, 24, 14, 2),
    "1.5B": (1536, 8960, 28, 12, 2),
    "3B": (2048, 11008, 36, 16, 2),
    "7B": (3584, 18944, 28, 28, 4),
    "14B": (5120, 13824, 48, 40, 8),
    "32B": (5120, 27648, 64, 40, 8),
    "72B": (8192, 29568, 80, 64, 8),
}
_WAYS = {  # whether there is a reference, LoRA's rank, and whether the rest is in 4 bits
    "All weights": (False, 0, False),
    "All weights, with a reference (`ppo.py`, `--kl-coef`)": (True, 0, False),
    "`--lora-rank 16`, with a reference or without": (True, 16, False),
    "The same with `--load-in-4bit`": (True, 16, True),
}


def save_outline(folder: Path, shape: tuple[int, ...]) -> str:
    """A config and a tokenizer of Qwen's size, without weights."""
    options = dict(zip(_KEYS, shape, strict=True)) | {"tie_word_embeddings": shape[0] <= 2048}
    transformers.Qwen2Config(vocab_size=151936, dtype="bfloat16", **options).save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(letters)} | {"<|endoftext|>": 151935}
    transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    return str(folder)


def main(sizes: tuple[str, ...] = tuple(_SHAPES)) -> None:
    workers = parallel.Workers(parallel.Flags(precision="bf16"))
    print(f"| Training | {' | '.join(f'{memory} GB' for memory in GPU_SIZES)} |\n{'|---' * (len(GPU_SIZES) + 1)}|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {size: save_outline(Path(scratch, size), _SHAPES[size]) for size in sizes}
        Path(scratch, "row.jsonl").write_text(f'{{"text": "{"a" * 1023}"}}')
        with contextlib.redirect_stdout(io.StringIO()):
            train, _ = data.load_texts(data.Flags(f"{scratch}/row.jsonl"), data.load_tokenizer(folders[sizes[0]]))
        for way, (has_copy, rank, four_bits) in _WAYS.items():
            needs = {}
            for size, folder in folders.items():
                flags = models.Flags(folder, lora_rank=rank, load_in_4bit=four_bits, gradient_checkpointing=True)
                needs[size] = models.Plan(has_copy=has_copy).least_bytes(flags, train, workers)
            cells = []
            for memory in GPU_SIZES:
                fitting = [size for size in sizes if needs[size] <= parallel.USABLE * (memory - 1) * 2**30]
                cells.append(f"{fitting[-1]} ({needs[fitting[-1]] / 2**30:.0f} GB)")
            print(f"| {way} | {' | '.join(cells)} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
