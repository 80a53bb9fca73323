"""Runs each burst of requests without drafts, and then with a Predicted Output that plants right and wrong drafts."""

import contextlib
import inspect
import itertools
import json
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import typer

from agspec_cli.terminal import printable
from agspec_cli.verify.comparison import Reply, flips
from agspec_cli.verify.server import Answer, Server
from agspec_cli.verify.traffic import BURST_SIZE, Request, Traffic, without_seed_or_allowed_tokens
from agspec_cli.verify.verdict import Outcome, Result, Verdict, judge
from agspec_proto.endpoints import ModelServer
from agspec_proto.errors import UserError

_FILLERS = "#@"  # These characters are the mistakes that are planted in a Predicted Output.


def run(address: ModelServer, seed: int, seconds: float) -> int:
    """Prints the verdict, and returns the exit code."""
    deadline = time.monotonic() + seconds
    with contextlib.closing(Server(address)) as server, ThreadPoolExecutor(BURST_SIZE) as threads:
        # The prompts are real code. On random tokens a model is unstable, so that rounding would look like a fault.
        traffic = Traffic(seed, server.limits, server.encode(inspect.getsource(judge)))
        typer.echo(printable(f"Checking {server.model} for about {seconds:g} s, with --seed {seed}."), err=True)
        results: list[Result] = []
        burst_s = 0.0
        while not results or time.monotonic() + burst_s / 2 < deadline:
            started = time.monotonic()
            try:
                results += _play(server, traffic, threads)
            except UserError as error:
                raise UserError(f"{error} (with --seed {seed}, after {len(results)} requests)") from error
            burst_s = time.monotonic() - started
    verdict = judge(results)
    _show(verdict, seed)
    return verdict.outcome.value


def _play(server: Server, traffic: Traffic, threads: ThreadPoolExecutor) -> list[Result]:
    requests = traffic.burst()
    if server.may_mix_up_options:
        requests = list(map(without_seed_or_allowed_tokens, requests))
    undrafted = list(threads.map(server.undrafted, requests))
    step_s = min(each.seconds / max(len(each.reply.tokens), 1) for each in undrafted)
    session_secrets = [secrets.token_hex(16) for _ in requests]  # Each secret names a new session in the sidecar.

    def send_drafted(request: Request, known: Answer, secret: str, arrival_step: int) -> Reply:
        time.sleep(arrival_step * step_s)
        return server.drafted(request, secret, "".join(request.guess(known.text, _FILLERS))).reply

    def finish(request: Request, known: Answer, secret: str, drafted: Reply) -> Result:
        reference = _reference(server, request, known.reply.tokens)
        own_reference = _reference(server, request, drafted.tokens) if flips(drafted, known.reply) else reference
        return Result(request, known.reply, reference, drafted, own_reference, server.close_session(secret))

    arrival_steps = itertools.accumulate(request.delay_steps for request in requests)
    drafted = list(threads.map(send_drafted, requests, undrafted, session_secrets, arrival_steps))
    for request, known in zip(requests, undrafted, strict=True):
        traffic.answered(request, known.reply.tokens)
    return list(threads.map(finish, requests, undrafted, session_secrets, drafted))


def _reference(server: Server, request: Request, tokens: Sequence[int]) -> Reply:
    """Returns the log-probabilities of `tokens` read as a prompt, or an empty reply if they cannot be compared.

    A grammar changes a reply's log-probabilities, but not a prompt's.
    """
    if "structured_outputs" in request.options or "logprobs" not in request.options:
        return Reply()
    return server.read_as_prompt(request, tokens)


def _show(verdict: Verdict, seed: int) -> None:
    typer.echo(f"{verdict.outcome.name.lower().replace('_', ' ')}: {verdict.reason}.")
    if verdict.outcome is Outcome.FAIL and verdict.request:
        request = verdict.request
        typer.echo(f"With --seed {seed}, it is request {request.number}:")
        typer.echo(json.dumps({"prompt": request.prompt} | request.options))
