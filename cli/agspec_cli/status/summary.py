"""Sums up the sidecar's status in the few lines that an operator wants."""

from agspec_cli.status.problems import problems
from agspec_proto.setups import drafter_advice, has_given_up
from agspec_proto.v1 import engine_pb2 as pb

_MAX_PROBLEMS = 3
_TOO_WIDE = 0.1  # An interval around 1 that is wider than this holds both a gain and a loss worth knowing of.


def summary(status: pb.GetStatusResponse) -> list[str]:
    is_on = status.drafting and status.engines and not any(map(has_given_up, status.engine_setups))
    baseline = "your drafter alone" if any(setup.drafter for setup in status.engine_setups) else "no drafts"
    lines = {
        "AgSpec": f"on, for {status.engines} engine(s)" if is_on else "not drafting",
        "Gain": _gain(status, baseline),
        "Tokens a step": f"{status.tokens_per_step:.2f}" if status.tokens_per_step else "no step yet",
        "Load": f"{status.running_requests} request(s) running; the sidecar uses "
        f"{status.resident_bytes >> 20:,} of {status.memory_limit_bytes >> 20:,} MiB",
    }
    found = list(problems(status))
    if len(found) > _MAX_PROBLEMS:
        found[_MAX_PROBLEMS - 1 :] = [f"{len(found) - _MAX_PROBLEMS + 1} more; run `agspec doctor`"]
    rows = [*lines.items(), *(("Problem", each) for each in found or ["none"])]
    rows += [("To gain more", each) for each in _advice(status)]
    return [f"{name + ':':15}{text}" for name, text in rows]


def _gain(status: pb.GetStatusResponse, baseline: str) -> str:
    if not status.speedup.ratio:
        return "not measured yet"
    recent = f"; last 5 minutes: {_speedup(status.recent_speedup)}" if status.recent_speedup.ratio else ""
    return f"{_speedup(status.speedup)} against {baseline}, prompts included{recent}"


def _speedup(speedup: pb.Speedup) -> str:
    interval = f"({speedup.low:.2f}x to {speedup.high:.2f}x)"
    cannot_tell = speedup.low < 1 < speedup.high and speedup.high - speedup.low > _TOO_WIDE
    return f"cannot tell {interval}" if cannot_tell else f"{speedup.ratio:.2f}x {interval}"


def _advice(status: pb.GetStatusResponse) -> list[str]:
    advice = list(dict.fromkeys(filter(None, map(drafter_advice, status.engine_setups))))[:1]
    if status.engines and not status.shares_replies:
        advice.append("--share helps when sessions do similar tasks; use it only if all users may see all replies")
    return advice
