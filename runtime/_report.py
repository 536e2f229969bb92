"""What compare.py finds, as a table in the terminal, report.json, report.html, and data to train on."""

import math
import time
from pathlib import Path
from typing import Any

import console
import data
from common import Prompt
from console import UserError
from parallel import Workers
from runtime import _log, _page, _past_runs, _picked, _saving, _verdicts, _written

_FILES = ("report.json", "report.html", "best.jsonl", "pairs.jsonl")
_COLUMNS = {"score": "score", "win_rate": "win rate", "win_rate_at_equal_length": "at equal length", "kl": "KL"}
_COLUMNS |= {"length": "length", "ended": "ended", "variety": "variety", "accuracy": "accuracy"}
_COLUMNS |= {"longer_wins": "longer wins"}
_NUMBERS = {"score": ".3f", "kl": ".2f", "length": ".1f", "variety": ".2f"}  # the others are shares


class Report:
    """`paths` are the models to load: for a run that has not ended, its last checkpoint."""

    def __init__(self, output_dir: str | None, names: list[str], source: data.Flags, workers: Workers) -> None:
        if not names:
            raise UserError("Name the models: --model BASELINE [OTHER ...]")
        self._names, self._workers, self.paths = names, workers, list(map(_model_in, names))
        default = workers.gather(f"runs/compare-{time.strftime('%Y%m%d-%H%M%S')}")[0]
        self._folder = Path(output_dir or default).expanduser()
        self._results: list[dict[str, Any]] = []
        self._answers: dict[int, dict[str, Any]] = {}
        self._ours = (_saving.json_if_ours(self._folder / "report.json") or {}).get("files", [])
        inputs = [Path(name).resolve() for name in [*source.datasets, *source.eval_dataset]]
        for path in (self._folder / name for name in _FILES):
            if path.exists() and (path.name not in self._ours or path.resolve() in inputs):
                raise UserError(f"A report would overwrite {path}. Choose another --output-dir.")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"--output-dir {self._folder}: cannot make that folder ({error.strerror}).") from None

    def add(self, result: dict[str, Any], answers: dict[str, Any] | None = None) -> None:
        """The next model's figures, and its answers' `texts` and `score`."""
        if answers:
            self._answers[len(self._results)] = answers
        self._results.append({"name": self._names[len(self._results)]} | _without_nan(result))

    def write(self, prompts: list[Prompt], flags: dict[str, Any]) -> None:
        if self._workers.is_main:
            tables, verdicts, rows = self._tables(), self._verdicts(), self._side_by_side(prompts)
            for row in rows[:3]:
                console.say(f"\n{row['prompt'][-200:]!r}")
                for each in row["answers"]:
                    console.say(f"  {each['name']}: {each['text'][:240]!r}")
            console.say("\n" + "\n\n".join([*map(_aligned, tables), "\n".join(verdicts)]))
            last = self._answers[max(self._answers)] if self._answers else None
            texts = _picked.training_data(prompts, last) if last and last["score"].shape[1] > 1 else {}
            runs = {name: _curves_of(path) for name, path in zip(self._names, self.paths, strict=True)}
            texts["report.html"] = _page.render(tables, verdicts, self._results, runs, rows)
            facts = {"models": self._results, "verdicts": verdicts, "prompts": len(prompts), "flags": flags}
            self._save(facts, texts)
            console.say(f"\nwrote {', '.join(str(self._folder / name) for name in ['report.json', *texts])}")
        self._workers.accelerator.wait_for_everyone()

    def _save(self, facts: dict[str, Any], texts: dict[str, str]) -> None:
        """All is written aside first, so that a failure leaves the earlier report whole."""
        listing = self._folder / "report.json"
        written = _written.listed_in(listing, _saving.json_if_ours(listing) or {}, {*self._ours} - {listing.name})
        with _saving.staging(self._folder, "Free some space, and repeat the command.") as stage:
            for name, text in texts.items():
                (stage / name).write_text(text, "utf-8", "backslashreplace")
            new = _written.checksums(stage, texts)
            files = sorted({listing.name, *texts, *self._ours})
            _saving.write_json(stage / listing.name, facts | {"files": files, "written": written | new})
            _saving.make_way(stage, written | _written.checksums(self._folder, [listing.name] * bool(self._ours)))
            _saving.move_in(stage, [listing.name, *texts])

    def _tables(self) -> list[list[list[str]]]:
        keys = [key for key in _COLUMNS if any(result.get(key) is not None for result in self._results)]
        main = [["model", *map(_COLUMNS.__getitem__, keys)]]
        main += [[result["name"], *(_cell(result, key) for key in keys)] for result in self._results]
        best = [
            [result["name"], str(each["n"]), *(_cell(each, key) for key in ("score", "pass", "kl"))]
            for result in self._results
            for each in result.get("best_of", [])
        ]
        return [main, [["model", "n", "best of n", "pass@n", "KL at most"], *best]] if best else [main]

    def _verdicts(self) -> list[str]:
        lines, first = [], min(self._answers, default=0)
        for index, result in enumerate(self._results):
            if index != first and result.get("win_rate") is not None:
                lines.append(_verdicts.on_answers(result, self._names[first]))
            if result.get("accuracy") is not None and (index != first or result["accuracy"] != 0.5):
                lines.append(_verdicts.on_pairs(result))
        return lines

    def _side_by_side(self, prompts: list[Prompt]) -> list[dict[str, Any]]:
        """Each prompt with each model's first answer, the largest differences first."""
        rows = []
        for row, prompt in enumerate(prompts):
            answers = [
                {"name": self._names[index], "text": each["texts"][row * each["score"].shape[1]]}
                | _without_nan({"score": each["score"][row, 0].item()})
                for index, each in self._answers.items()
            ]
            scores, words = [each["score"] or 0 for each in answers], [set(each["text"].split()) for each in answers]
            difference = (max(scores) - min(scores), len(set.union(*words) - set.intersection(*words)))
            text = (
                prompt.text
                if isinstance(prompt.text, str)
                else "\n".join(f"{m['role']}: {m['content']}" for m in prompt.text)
            )
            rows.append({"prompt": text, "answers": answers, "difference": difference})
        return sorted(rows, key=lambda row: row["difference"], reverse=True)


def _model_in(name: str) -> str:
    folder = Path(name).expanduser()
    if not _saving.holds_model(folder) and (checkpoints := _saving.checkpoints(folder)):
        console.say(f"{name} has no final model: taking {checkpoints[-1].name}.")
        return str(checkpoints[-1])
    return name


def _curves_of(path: str) -> list[dict[str, Any]]:
    return _log.read_metrics(_past_runs.run_folder_of(path))


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(result: dict[str, Any], key: str) -> str:
    if result.get(key) is None:
        return "-"
    interval = result.get(f"{key}_interval")
    return format(result[key], _NUMBERS.get(key, ".0%")) + (" ({:.0%} to {:.0%})".format(*interval) if interval else "")


def _aligned(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
