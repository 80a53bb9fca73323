"""How long the middleware keeps vLLM's event loop from its other requests, for a long conversation and a long reply."""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import time
from typing import Any

import steppers
import workloads
from agspec_adapters.http.asgi import Message, Receive, Send
from agspec_adapters.vllm.middleware import Middleware
from bench_step import stdlib_sources

CONVERSATION_TOKENS = 128_000
RESULT_CHARS = 4000
REPLY_CHUNKS = 32_000
REPEATS = 5


def conversation() -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Read the library."}]
    texts = iter(stdlib_sources("*.py"))
    tokens = 0
    while tokens < CONVERSATION_TOKENS:
        text = next(texts)[:RESULT_CHARS]
        name = f"call{len(messages)}"
        call = {"id": name, "function": {"name": "bash", "arguments": json.dumps({"command": f"cat {name}.py"})}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": name, "content": text})
        tokens += len(workloads.tokenizer().encode(text))
    return messages


async def stalls(messages: list[dict[str, Any]], chunks: int) -> dict[str, float]:
    """Returns another task's longest wait: in the loop's CPU time, and in wall time, which adds waits for the GIL."""
    body = json.dumps({"stream": True, "messages": messages}).encode()
    event = b'data: {"choices": [{"index": 0, "delta": {"content": " word"}}]}\n\n'

    async def vllm(scope: Message, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "http.response.start", "status": 200})
        for chunk in [event] * chunks + [b"data: [DONE]\n\n"]:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async def send(message: Message) -> None:
        await asyncio.sleep(0)

    middleware = Middleware(vllm)
    own = []
    clock = []
    for _ in range(REPEATS):
        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}
        request = asyncio.create_task(middleware(scope, receive, send))
        gaps = []
        while not request.done():
            own_before = time.thread_time()
            clock_before = time.perf_counter()
            await asyncio.sleep(0)
            gaps.append((time.thread_time() - own_before, time.perf_counter() - clock_before))
        await request
        await asyncio.sleep(1)  # The request's tool results need this time to reach the sidecar.
        own.append(max(gap for gap, _ in gaps))
        clock.append(max(gap for _, gap in gaps))
    return {"loop_ms": round(1e3 * statistics.median(own), 2), "clock_ms": round(1e3 * statistics.median(clock), 2)}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with contextlib.ExitStack() as stack:
        os.environ["AGSPEC_SOCKET"] = str(steppers.Sidecar(stack, []).socket)
        cases = {"conversation": (conversation(), 1), "reply": (conversation()[:1], REPLY_CHUNKS)}
        print(json.dumps({name: asyncio.run(stalls(*case)) for name, case in cases.items()}))


if __name__ == "__main__":
    main()
