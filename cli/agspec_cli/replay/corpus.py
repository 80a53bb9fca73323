"""Implements `agspec corpus`, which builds or describes a file of indexed text that every session can draft from."""

import json
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import typer

from agspec_cli.inputs import messages, progress_bar, refuse_overwrite, report_skip
from agspec_cli.terminal import printable
from agspec_core.corpora.global_corpus import VERSION, CorpusFile, write_corpus
from agspec_core.offline import corpus_sources
from agspec_core.text.tokenizer import load_tokenizer
from agspec_proto.files.text import FileError

_SECRETS_SHOWN = 20


def build(inputs: list[Path], tokenizer: str, output: Path) -> None:
    secrets: Counter[str] = Counter()

    def warn(path: Path, kind: str) -> None:
        secrets[kind] += 1
        if secrets.total() <= _SECRETS_SHOWN:
            messages.print(f"warning: {path} seems to hold {kind}", style="yellow")

    def warn_unread(error: FileError) -> None:
        messages.print(f"warning: {error}. It looks like a log, but is indexed as plain text.", style="yellow")

    with progress_bar() as progress:
        refuse_overwrite(output, inputs)
        loaded = load_tokenizer(tokenizer)
        task = progress.add_task("Tokenising", total=None)

        def documents() -> Iterator["array[int]"]:
            tokens = 0
            for document in corpus_sources.documents(
                inputs, loaded, on_skip=report_skip, on_secret=warn, on_unread_log=warn_unread
            ):
                tokens += len(document)
                progress.update(task, description=f"Read {tokens:,} tokens")
                yield document
            progress.update(task, description=f"Sorting {tokens:,} tokens")

        info = write_corpus(output, documents(), loaded, tokenizer)
    if secrets:
        messages.print(
            f"warning: {secrets.total()} of the inputs may hold secrets. Every session can draft from this corpus, "
            "and so learn its text. Remove them and build it again.",
            style="bold yellow",
        )
    typer.echo(f"Wrote {output}: {info.tokens:,} tokens in {info.documents:,} documents, {info.file_bytes:,} bytes.")


def describe(path: Path, *, as_json: bool) -> None:
    corpus = CorpusFile(path)
    corpus.check_contents()
    facts = {
        "version": VERSION,
        "tokenizer": corpus.info.tokenizer,
        "tokenizer_fingerprint": corpus.info.tokenizer_fingerprint,
        "documents": corpus.info.documents,
        "tokens": corpus.info.tokens,
        "bytes": corpus.info.file_bytes,
        "bytes_per_token": round(corpus.info.file_bytes / max(corpus.info.tokens, 1), 2),
    }
    lines = (f"{name.replace('_', ' ')}: {value}" for name, value in facts.items())
    typer.echo(json.dumps(facts) if as_json else printable("\n".join(lines)))
