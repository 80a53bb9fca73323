"""One session through a day of calls and edits, beside a growing log. Compare it with a fresh one at the end."""

import argparse
import contextlib
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import steppers
import workloads
from agspec_adapters.engine.link import Row
from agspec_core.offline.replay.score import NO_DRAFT, verify
from agspec_proto import endpoints
from agspec_proto.tags import Tags
from agspec_proto.v1 import sessions_pb2 as pb
from agspec_proto.v1.sessions_pb2_grpc import SessionServiceStub
from bench_step import resident_bytes, stdlib_sources

SECRET = steppers.secret_of(0)
BLOCK_LINES = 20
WINDOW_TOKENS = 16_000


class Block(NamedTuple):
    """A block is the BLOCK_LINES lines of a file that one call types again."""

    path: str
    first_line: int


@dataclass
class Project:
    files: dict[str, list[str]]
    chance: random.Random = field(default_factory=lambda: random.Random(0))

    def block(self) -> Block:
        path = self.chance.choice([path for path in self.files if path != "server.log"])
        return Block(path, self.chance.randrange(len(self.files[path]) - BLOCK_LINES))

    def edit(self) -> str:
        path, line = self.block()
        indent = self.files[path][line].removesuffix(self.files[path][line].lstrip(" "))
        self.files[path][line] = f"{indent}limit_{self.chance.randrange(999)} = {self.chance.randrange(99_999)}\n"
        return path

    def log(self) -> str:
        self.files["server.log"] += [f"INFO GET /items/{self.chance.randrange(99_999)} 200\n" for _ in range(5)]
        return "server.log"

    def reply(self, block: Block) -> list[int]:
        path, line = block
        return workloads.tokenizer().encode("".join(self.files[path][line : line + BLOCK_LINES])).tolist()


class Agent:
    def __init__(self, stack: contextlib.ExitStack, project: Project) -> None:
        self._sidecar = steppers.Sidecar(stack, [])
        self._project = project
        self._stub = SessionServiceStub(stack.enter_context(endpoints.connect(self._sidecar.socket)))
        self._stub.OpenSession(pb.OpenSessionRequest(secret=SECRET))
        self._idle_bytes = resident_bytes(self._sidecar.process.pid)
        self._conversation: list[int] = []
        self.send(list(project.files), "file_opened")

    def send(self, paths: Sequence[str], kind: str = "file_edited") -> None:
        def events() -> Iterator[pb.StreamEventsRequest]:
            for path in paths:
                event = pb.StreamEventsRequest(secret=SECRET)
                file = getattr(event, kind)
                file.path = path
                file.text = "".join(self._project.files[path])
                yield event

        if refusals := [each.refusal for each in self._stub.StreamEvents(events()) if each.refusal]:
            raise RuntimeError(refusals[0])

    def call(self, reply: list[int]) -> int:
        """Returns the steps that the reply takes. The prompt is the conversation's latest part, so it has no file."""
        link = self._sidecar.link
        key = str(len(self._conversation))
        self._conversation += workloads.tokenizer().encode(f"\nStep {key} is done. Go on.\n")
        tokens = self._conversation[-WINDOW_TOKENS:]
        link.add(key, Tags(SECRET), tokens)  # The link keeps this list, and each step sends what was appended.
        self._sidecar.wait_started(key)
        steps = 1
        position = 1
        last = NO_DRAFT
        tokens += reply[:1]
        while position < len(reply):
            link.send([Row(key, verified_len=last.drafted, max_draft_len=steppers.MAX_DRAFT_LEN)])
            last = verify(link.collect().get(key, []), reply, position)
            tokens += reply[position : position + last.accepted + 1]
            steps += 1
            position += last.accepted + 1
        link.end(key, verified_len=last.drafted)
        self._conversation += reply
        return steps

    def memory(self) -> dict[str, int]:
        grown = resident_bytes(self._sidecar.process.pid) - self._idle_bytes
        return {"resident": grown, "own count": self._sidecar.status().index_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--edits", type=int, default=5000)
    parser.add_argument("--files", type=int, default=200)
    options = parser.parse_args()
    texts = [text for text in (*stdlib_sources("*.py"), *stdlib_sources("[a-s]*/*.py")) if 4000 < len(text) < 40_000]
    files = {f"{number}.py": text.splitlines(keepends=True) for number, text in enumerate(texts[: options.files])}
    project = Project(files | {"server.log": []})
    tenth = max(options.calls // 10, 1)
    blocks = [project.block() for _ in range(options.calls - tenth)]

    with contextlib.ExitStack() as stack:
        long = Agent(stack, project)
        replies = []
        steps = []
        for number, block in enumerate([*blocks, *blocks[:tenth]]):
            edits = options.edits * (number + 1) // options.calls - options.edits * number // options.calls
            long.send([*(project.edit() for _ in range(edits)), project.log()])
            replies.append(project.reply(block))
            steps.append(long.call(replies[-1]))
        fresh = Agent(stack, project)
        for reply in replies:
            fresh.call(reply)
        ours = long.memory()
        theirs = fresh.memory()
        # The last tenth can copy from the first tenth's replies, so both sessions also get work that is new.
        unseen = [project.reply(project.block()) for _ in range(tenth)]
        long_steps, fresh_steps = (sum(map(agent.call, unseen)) for agent in (long, fresh))

    first = sum(map(len, replies[:tenth])) / sum(steps[:tenth])
    last = sum(map(len, replies[-tenth:])) / sum(steps[-tenth:])
    summary = {
        "files": len(files),
        "mib": {name: round(size / 2**20) for name, size in ours.items()},
        "memory_vs_fresh": {name: round(ours[name] / theirs[name], 2) for name in ours},
        "tokens_per_step": round(first, 2),
        "last_tenth_vs_first": round(last / first, 3),
        "new_work_vs_fresh": round(fresh_steps / long_steps, 3),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
