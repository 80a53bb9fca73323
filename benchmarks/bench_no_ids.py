"""What clients without a session id lose in modelled speed-up, and what a new session costs the sidecar."""

import argparse
import json
import secrets
import statistics
import sysconfig
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table

import workloads
from agspec_adapters import Session
from agspec_cli.processes import start_sidecar, stop
from agspec_core import _native
from agspec_core.corpora.live import Indexer
from agspec_core.offline.replay.lab import Lab
from agspec_core.offline.replay.player import Player, Sources
from agspec_core.offline.trajectory import Call, Episode, TokenizedCall
from agspec_core.policies.cost import LIGHT, LOADED
from agspec_core.text.forms import forms_for
from agspec_proto import endpoints
from agspec_proto.chat.requests import Request
from agspec_proto.lineage import inputs
from agspec_proto.lineage.offers import Offers
from agspec_proto.v1 import engine_pb2 as pb
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub

PROMPT_TOKENS = 100_000
RESULT_CHARS = 4000
REPEATS = 5


class PlayerWithoutIds(Player):
    """This player splits each logged run into the sessions that the middleware would infer from its prompts."""

    def indexed_calls(self, episode: Episode, sources: Sources) -> Iterator[tuple[TokenizedCall, _native.LiveIndex]]:
        trajectory = episode.trajectory
        forms = forms_for(diffs=trajectory.edit_format == "diff", json_tool_calls=trajectory.tool_call_format == "json")
        offers = Offers()
        sessions: dict[str, Indexer] = {}
        histories: dict[str, list[str]] = {}
        for number, tokenized in enumerate(episode.calls):
            call = tokenized.call
            messages = ([] if call.fresh else histories.get(call.role, [])) + [each.text for each in call.inputs]
            histories[call.role] = [*messages, trajectory.written(call)]
            hashes = inputs.hashes(
                Request.of({"messages": [{"role": "user", "content": each} for each in messages]}), ""
            )
            secret = offers.claim(hashes.earlier) or secrets.token_hex(16)
            offers.offer(secret, [hashes.whole])
            shown = [call]
            if secret not in sessions:
                sessions[secret] = Indexer(_native.LiveIndex(self.index_kind), self.tokenizer)
                shown[:0] = still_shown(trajectory.calls[:number], set(messages))
            indexer = sessions[secret]
            for each in shown:
                for file in each.files:
                    indexer.add_file(file.path, file.text, forms)
                for result in each.results:
                    indexer.add_tool_output(result.text, forms, result.command, result.path)
            yield tokenized, indexer.workspace.index


def still_shown(earlier: tuple[Call, ...], messages: set[str]) -> list[Call]:
    """Returns the calls whose last input a prompt still has. A new session indexes their files and results."""
    return [call for call in earlier if call.inputs and call.inputs[-1].text in messages]


def kept_speedup(folder: Path) -> list[float]:
    """Returns the modelled speed-up without ids over the speed-up with ids, at light and at heavy load."""
    with_ids = workloads.lab(folder)
    without = Lab(PlayerWithoutIds(with_ids.player.tokenizer), with_ids.episodes, with_ids.history)
    return [
        without.run("adaptive", cost).totals().speedup(cost) / with_ids.run("adaptive", cost).totals().speedup(cost)
        for cost in (LIGHT, LOADED)
    ]


def long_history() -> tuple[list[str], "array[int]"]:
    """Returns tool results made of Python's own source, and the prompt that holds them."""
    source = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py")))
    results: list[str] = []
    prompt = array("I")
    while len(prompt) < PROMPT_TOKENS:
        results.append(source[len(results) * RESULT_CHARS :][:RESULT_CHARS])
        prompt += workloads.tokenizer().encode(results[-1])
    return results, prompt


def cpu_milliseconds(pid: int) -> float:
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e6


def sidecar_times(folder: Path) -> dict[str, float]:
    """Returns the median CPU milliseconds of a long call: in a new session, and in one that had the call before it."""
    results, prompt = long_history()
    last_result = workloads.tokenizer().encode(results[-1])
    socket = folder / "sidecar.sock"
    sidecar = start_sidecar(socket, "--tokenizer", "tekken")

    def call(session: Session, new_results: list[str], tokens: "array[int]") -> float:
        before = cpu_milliseconds(sidecar.pid)
        for result in new_results:
            session.tool_output(result)
        session.wait_indexed(60)
        engine.StartRequest(pb.StartRequestRequest(engine_id=engine_id, secret=session.secret, prompt=tokens.tobytes()))
        return cpu_milliseconds(sidecar.pid) - before

    try:
        engine = EngineServiceStub(endpoints.connect(endpoints.engine_socket(socket)))
        engine_id = engine.RegisterEngine(pb.RegisterEngineRequest()).engine_id
        times: dict[str, list[float]] = {"new": [], "continued": []}
        for _ in range(REPEATS):
            with Session(socket) as continued, Session(socket) as new:
                call(continued, results[:-1], prompt[: -len(last_result)])
                times["continued"].append(call(continued, results[-1:], prompt))
                times["new"].append(call(new, results, prompt))
    finally:
        stop(sidecar)
    return {kind: statistics.median(values) for kind, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=workloads.folders)
    kept = workloads.for_each(kept_speedup, parser.parse_args().workloads)
    with tempfile.TemporaryDirectory(prefix="agspec-") as name:
        times = sidecar_times(Path(name))
    table = Table("workload", "light", "loaded", caption="Modelled speed-up, without ids over with")
    for workload, ratios in kept.items():
        table.add_row(workload, *(f"{ratio:.1%}" for ratio in ratios))
    Console(width=120).print(table)
    print(
        f"CPU for a call of {PROMPT_TOKENS:,} tokens: {times['continued']:.0f} ms continued, {times['new']:.0f} ms new"
    )
    print(json.dumps({"kept": kept, "cpu_ms": times}))


if __name__ == "__main__":
    main()
