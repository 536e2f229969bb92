"""--dry-run: what the model will see."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from plainrlhf import console
from plainrlhf._checksum import checksum
from plainrlhf.chat import Tokenizer
from plainrlhf.records import Labelled, Pair, Prompt, Tokens

_Shown = Tokens | Pair | Prompt | Labelled


def write(examples: Iterable[_Shown], tokenizer: Tokenizer, folder: Path, inputs: list[Path]) -> Path:
    """Show three examples, and write the first 1,000 to preview.jsonl.

    If that name is taken by one of the `inputs`, or by anything but our own last preview, the name gets a number.
    """
    receipt = folder / ".preview"  # holds the last preview's checksum
    path = folder / "preview.jsonl"
    numbers = itertools.count(2)
    while path.exists() and (any(map(path.samefile, inputs)) or not _is_ours(path, receipt)):
        path = folder / f"preview-{next(numbers)}.jsonl"

    lines = []
    for number, example in enumerate(itertools.islice(examples, 1000), 1):
        lines.append(json.dumps(_as_text(example, tokenizer)) + "\n")
        if number <= 3:
            _show(example, f"example {number}", tokenizer)
    path.write_text("".join(lines), "utf-8")
    receipt.write_text(str(checksum(path)))
    return path


def _is_ours(path: Path, receipt: Path) -> bool:
    return receipt.exists() and receipt.read_text() == str(checksum(path))


def _as_text(example: _Shown, tokenizer: Tokenizer) -> dict[str, object]:
    def answer(tokens: Tokens) -> str:
        return tokenizer.decode(tokens.ids)[len(tokenizer.decode(tokens.prompt)) :]

    if isinstance(example, Prompt):
        return {"prompt": tokenizer.decode(example.ids)}
    if isinstance(example, Pair):
        prompt = tokenizer.decode(example.chosen.prompt)
        return {"prompt": prompt, "chosen": answer(example.chosen), "rejected": answer(example.rejected)}
    if isinstance(example, Labelled):
        return _as_text(example.tokens, tokenizer) | {"label": example.is_liked}
    trained = "".join(text for text, is_trained in _pieces(example, tokenizer) if is_trained)
    return {"text": tokenizer.decode(example.ids), "trained": trained}


def _show(example: _Shown, title: str, tokenizer: Tokenizer) -> None:
    if isinstance(example, Prompt):
        _show(Tokens.join(example.ids, []), title, tokenizer)
    elif isinstance(example, Pair):
        _show(example.chosen, title, tokenizer)
        _show(example.rejected, title, tokenizer)
    elif isinstance(example, Labelled):
        _show(example.tokens, f"{title}, thumbs {'up' if example.is_liked else 'down'}", tokenizer)
    else:
        marked = "".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in _pieces(example, tokenizer))
        console.say(f"--- {title}, trained tokens in ⟦ ⟧\n{marked}")


def _pieces(tokens: Tokens, tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
    """The text in pieces, each with whether it is trained.

    A piece is decoded together with the tokens before it, since those decide whether it starts with a space.
    """
    start = 0
    for is_trained, run in itertools.groupby(tokens.scored):
        end = start + len(list(run))
        before = tokens.ids[max(start - 8, 0) : start]
        yield tokenizer.decode(before + tokens.ids[start:end])[len(tokenizer.decode(before)) :], is_trained
        start = end
