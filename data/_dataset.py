"""Users' rows in, examples out: read, recognise the layout, tokenize, cache and report."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub
import numpy as np
import pyarrow as pa

import console
from common import Pair, Prompt, Tokens
from console import Count, UserError
from data._files import Source
from data._layouts import Kind, Layout, Row, Unusable
from data._tokens import Tokenizer

_HERE = Path(__file__).resolve().parent
_SEQUENCES = pa.list_(pa.list_(pa.int32()))
_SCHEMA = pa.schema(
    {"ids": _SEQUENCES, "edges": _SEQUENCES, "row": pa.int64(), "hash": pa.int64()}
    | {"more": pa.string(), "others": pa.string()}
)


@dataclass
class Flags:
    """The data."""

    dataset: str | None = None
    """A file, a folder or a Hub id. By default the script's file in examples/, with its held-out twin."""
    dataset_config: str | None = None
    """The configuration of a Hub data set."""
    split: str | None = None
    """The split to train on; train by default."""
    streaming: bool = False
    """Tokenize while training, and store nothing. Needs --max-steps."""
    eval_dataset: list[str] = field(default_factory=list)
    """Sets to evaluate before the first step, periodically and at the end."""
    eval_split: str | None = None
    """The split to evaluate; test by default. Alone, it names a split of --dataset."""
    columns: list[str] = field(default_factory=list)
    """Other column names, as in: prompt=question chosen=response_j."""
    chat: bool = False
    """Treat plain strings as user and assistant turns."""
    max_length: Count | None = None
    """Tokens in a prompt and its answer: 1,024, or the model's limit if lower. Longer rows are dropped."""
    truncate: bool = False
    """Cut longer rows at the end instead."""


class Dataset:
    """One split as examples: memory-mapped and indexable, or tokenized on the way if it streams."""

    def __init__(
        self, name: str, flags: Flags, tokenizer: Tokenizer, kind: Kind, training: bool, for_scorer: bool, reserve: int
    ) -> None:
        self.name, self.streaming = name, flags.streaming and training
        self._flags, self._tokenizer, self._kind, self._for_scorer = flags, tokenizer, kind, for_scorer
        self._max_length = flags.max_length or min(1024, tokenizer.max_length)
        if self._max_length > tokenizer.max_length:
            raise UserError(f"--max-length {self._max_length} is above this model's limit of {tokenizer.max_length}.")
        if reserve >= self._max_length:
            raise UserError(f"--max-new-tokens {reserve} leaves a prompt no room in --max-length {self._max_length}.")
        self._room = self._max_length - reserve
        self._layout = Layout(kind, flags.columns, flags.chat)
        split, default_split = (flags.split, "train") if training else (flags.eval_split, "test")
        config = flags.dataset_config if training or name == flags.dataset else None
        self._source = Source(name, split, default_split, config, self.streaming, self._layout.is_column)
        self._stats: dict[str, Any] = {}
        settings = (kind, for_scorer, self._room, flags.columns, flags.chat, flags.truncate)
        self.fingerprint = _digest([self._source.fingerprint(), tokenizer.fingerprint(), settings])
        if self.streaming:
            next(self._records())  # a mistake in the layout shows now, before any weights load
        else:
            self._table = self._cached()
            self.fingerprint = self._stats["tokens_digest"]
        self.columns_fingerprint: str | None = self._stats.get("others_digest")
        self.is_chat: bool = self._stats["chat"]
        self._report()

    def __len__(self) -> int:
        return self._stats["kept"]

    @property
    def mean_length(self) -> int:
        """Of the rows read so far, in tokens, with the room that is left for a response."""
        lengths = {min(int(length), self._room): count for length, count in self._stats["lengths"].items()}
        mean = sum(length * count for length, count in lengths.items()) // sum(lengths.values())
        return mean + self._max_length - self._room

    def __getitem__(self, index: int) -> Any:
        return self._example(self._table.slice(index, 1).to_pylist()[0])

    def __iter__(self) -> Iterator[Any]:
        if not self.streaming:
            yield from (self[index] for index in range(len(self)))
            return
        yield from map(self._example, self._records())
        self._report(ended=True)

    def _example(self, record: dict[str, Any]) -> Pair | Tokens | Prompt:
        more = json.loads(record["more"])
        if self._kind == "prompts":
            return Prompt(record["ids"][0], **more)
        spans = [[edges[i : i + 2] for i in range(0, len(edges), 2)] for edges in record["edges"]]
        sides = list(map(Tokens.from_spans, record["ids"], spans))
        others = json.loads(record["others"])
        if self._kind == "pairs":
            return Pair(sides[0], sides[1], more["margin"], record["row"], others)
        return Tokens(sides[0].ids, sides[0].scored, others)

    def _record(self, row: Row) -> dict[str, Any]:
        if self._kind == "prompts":
            sides = [Tokens.join(self._tokenizer.encode_prompt(row), [])]
        else:
            sides = self._tokenizer.encode_answers(row, self._for_scorer)
        if len(sides) == 2 and sides[0].ids == sides[1].ids:
            raise Unusable("identical answers")
        length = max(side.size for side in sides)
        self._stats["lengths"][length] += 1
        if length > self._room:
            # A chat prompt cut at the end would lose the header that asks for an answer.
            if not self._flags.truncate or (self._kind == "prompts" and isinstance(row.prompt, list)):
                reserved = " less --max-new-tokens" if self._kind == "prompts" else ""
                raise Unusable(f"longer than --max-length{reserved} ({self._room} tokens)")
            sides = [self._tokenizer.cut(side, self._room, self._for_scorer) for side in sides]
        if not sides[0].ids or (self._kind != "prompts" and not all(any(side.scored) for side in sides)):
            raise Unusable("no answer left within --max-length" if length > self._room else "no tokens")
        if len(sides) == 2 and sides[0].ids == sides[1].ids:
            raise Unusable("identical answers within --max-length")
        self._stats["truncated"] += length > self._room
        more: dict[str, Any] = {"margin": row.margin}
        if self._kind == "prompts":
            text = self._tokenizer.decode(sides[0].ids, special=False) if row.ids or length > self._room else row.prompt
            more = {"text": text, "columns": row.columns, "template_kwargs": row.template_kwargs}
        ids = [side.ids for side in sides]
        edges = [np.flatnonzero(np.diff([False, *side.scored, False])).tolist() for side in sides]
        record = {"ids": ids, "edges": edges, "hash": int(_digest(ids)[:15], 16)}
        others = {} if self._kind == "prompts" else row.others
        return record | {"more": json.dumps(more, default=str), "others": json.dumps(others, default=str)}

    def _records(self) -> Iterator[dict[str, Any]]:
        stats = self._stats = {"kept": 0, "truncated": 0, "dropped": {}, "lengths": Counter(), "chat": False}
        for where, number, raw in self._source:
            try:
                row = self._layout.parse(raw)
                record = self._record(row) | {"row": number}
            except Unusable as reason:
                stats["dropped"].setdefault(str(reason), []).append(number)
                continue
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            stats["kept"] += 1
            stats["chat"] |= isinstance(row.prompt, list)
            stats["layout"] = self._layout.description
            yield record
        if not stats["kept"]:
            raise UserError(f"{self.name}: no row is left to use. Dropped: {'; '.join(self._dropped())}.")

    def _cached(self) -> pa.Table:
        """The key covers the content, the tokenizer, the flags and the code that reads, so ids are never stale."""
        code = [path.read_bytes() for path in sorted(_HERE.glob("*.py"))]
        path = huggingface_hub.cached_assets_path("plainrlhf") / f"{_digest([self.fingerprint, code])}.arrow"
        with filelock.FileLock(path.with_suffix(".lock")):  # one process tokenizes while the others wait
            if not (path.exists() and path.with_suffix(".json").exists()):
                partial = path.with_suffix(".partial")
                try:
                    digests = self._write_arrow(partial)
                    path.with_suffix(".json").write_text(json.dumps(self._stats | digests))
                    partial.replace(path)
                except OSError as error:
                    raise UserError(
                        f"cannot write {path} ({error}). Free some space, or set HF_ASSETS_CACHE."
                    ) from None
                finally:
                    partial.unlink(missing_ok=True)
        self._stats = json.loads(path.with_suffix(".json").read_text())
        return pa.ipc.open_file(pa.memory_map(str(path))).read_all()

    def _write_arrow(self, path: Path) -> dict[str, str]:
        """Gives digests of the content. Stored runs hold them, so what goes into one must never change."""
        tokens, others = hashlib.sha256(), hashlib.sha256()
        with pa.ipc.new_file(str(path), _SCHEMA) as writer:
            records = iter(console.progress("tokenizing", iterable=self._records(), unit=" rows"))
            while chunk := list(itertools.islice(records, 1000)):
                writer.write_batch(pa.RecordBatch.from_pylist(chunk, _SCHEMA))
                tokens.update(repr([(each["hash"], each["edges"], each["more"]) for each in chunk]).encode())
                others.update(repr([each["others"] for each in chunk]).encode())
        return {"tokens_digest": tokens.hexdigest(), "others_digest": others.hexdigest()}

    def _dropped(self) -> list[str]:
        return [
            f"{len(rows):,} {reason}: row {', '.join(map(str, rows[:10]))}{', ...' if len(rows) > 10 else ''}"
            for reason, rows in self._stats["dropped"].items()
        ]

    def _report(self, ended: bool = False) -> None:
        stats = self._stats
        heading = f"{self.name}: {'chats' if stats['chat'] else 'plain text'} from {stats['layout']}"
        if self.streaming and not ended:
            console.say(f"{heading}; streaming")
            return
        dropped = sum(map(len, stats["dropped"].values()))
        console.say(f"{heading}; kept {stats['kept']:,} rows, dropped {dropped:,}, truncated {stats['truncated']:,}")
        for line in self._dropped():
            console.say(f"  dropped {line}")

    def preview(self, folder: Path) -> None:
        """Show what the model will see, and write the first 1,000 examples to preview.jsonl."""
        decode = self._tokenizer.decode
        with (folder / "preview.jsonl").open("w", encoding="utf-8") as file:
            for index, example in enumerate(itertools.islice(self, 1000)):
                if isinstance(example, Prompt):
                    sides, line = [Tokens.join(example.ids, [])], {"prompt": decode(example.ids)}
                elif isinstance(example, Pair):
                    sides, line = [example.chosen, example.rejected], {"prompt": decode(example.chosen.prompt)}
                    line |= {"chosen": self._answer(example.chosen), "rejected": self._answer(example.rejected)}
                else:
                    trained = "".join(text for text, scored in self._pieces(example) if scored)
                    sides, line = [example], {"text": decode(example.ids), "trained": trained}
                file.write(json.dumps(line) + "\n")
                for side in sides if index < 3 else []:
                    marked = "".join(f"⟦{text}⟧" if scored else text for text, scored in self._pieces(side))
                    console.say(f"--- example {index + 1}, trained tokens in ⟦ ⟧\n{marked}")
        lengths = np.repeat(list(map(int, self._stats["lengths"])), list(self._stats["lengths"].values()))
        spread = ", ".join(f"{share}%: {np.percentile(lengths, share):.0f}" for share in (50, 90, 99, 100))
        console.say(f"---\nlength percentiles in tokens: {spread}")
        console.say(f"{(lengths > self._room).sum():,} rows do not fit --max-length {self._max_length}")
        console.say(f"wrote {folder / 'preview.jsonl'}")

    def _pieces(self, tokens: Tokens) -> Iterator[tuple[str, bool]]:
        """Runs of trained and untrained text. Each is decoded after what precedes it, which decides its first space."""
        end, shown = 0, 0
        for scored, run in itertools.groupby(tokens.scored):
            end += len(list(run))
            text = self._tokenizer.decode(tokens.ids[:end])
            yield text[shown:], scored
            shown = len(text)

    def _answer(self, tokens: Tokens) -> str:
        return self._tokenizer.decode(tokens.ids)[len(self._tokenizer.decode(tokens.prompt)) :]


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _load(
    flags: Flags, tokenizer: Tokenizer, kind: Kind, for_scorer: bool = False, reserve: int = 0
) -> tuple[Dataset, dict[str, Dataset]]:
    name = flags.dataset
    eval_names = flags.eval_dataset or ([name] if name and flags.eval_split else [])
    if name and eval_names and not flags.eval_dataset and Path(name).is_file():
        raise UserError(f"--eval-split: {name} is one file and has no splits. Use --eval-dataset FILE.")
    if name is None:
        stem = _HERE.parent / "examples" / ("prompts" if kind == "prompts" else "pairs")
        name, eval_names = f"{stem}_train.jsonl", eval_names or [f"{stem}_test.jsonl"]
    train = Dataset(name, flags, tokenizer, kind, True, for_scorer, reserve)
    tokenizer.format = "chat" if train.is_chat else "plain"
    if tokenizer.hf.chat_template and not train.is_chat:
        console.say("The strings are trained as they are. The model has a chat template: --chat would apply it.")
    evals: dict[str, Dataset] = {}
    for eval_name in eval_names:
        held_out = Dataset(eval_name, flags, tokenizer, kind, False, for_scorer, reserve)
        label = Path(eval_name.removesuffix(".gz")).stem
        evals[f"{label}-{len(evals) + 1}" if label in evals else label] = held_out
        if not train.streaming and (both := np.isin(held_out._table["hash"], train._table["hash"]).sum()):
            console.warn(f"{both:,} of the {len(held_out):,} rows of {eval_name} are also in the training set.")
    return train, evals


def load_pairs(flags: Flags, tokenizer: Tokenizer, for_scorer: bool = False) -> tuple[Dataset, dict[str, Dataset]]:
    """The training set and the evaluation sets by name, as `common.Pair`s."""
    if for_scorer:
        tokenizer.use_distinct_pad()
    return _load(flags, tokenizer, "pairs", for_scorer)


def load_texts(flags: Flags, tokenizer: Tokenizer) -> tuple[Dataset, dict[str, Dataset]]:
    """The same as `common.Tokens`, for supervised training."""
    return _load(flags, tokenizer, "texts")


def load_prompts(flags: Flags, tokenizer: Tokenizer, max_new_tokens: int) -> tuple[Dataset, dict[str, Dataset]]:
    """The same as `common.Prompt`s that leave room for the response."""
    return _load(flags, tokenizer, "prompts", reserve=max_new_tokens)
