"""A replay as one self-contained page. It has no scripts, and all text from logs is escaped."""

from collections import defaultdict
from collections.abc import Iterator
from html import escape

from agspec_cli.html import charts, pages
from agspec_cli.replay.report import Report
from agspec_core.corpora.live import Corpus
from agspec_core.offline.replay import verdict
from agspec_core.offline.replay.labels import LABELS
from agspec_core.offline.replay.score import CallScore, Score
from agspec_core.policies.profile import ALL, Profile
from agspec_core.text.tokenizer import Tokenizer

_MAX_TURN = 40
_MAX_SHOWN_TOKENS = 1500
_SOURCES = {
    "session": "from the conversation",
    "workspace": "from a file",
    "global": "from the history",
    "shared": "from another session",
    "drafted": "drafted",
}


def html_of(report: Report, profile: Profile | None) -> str:
    """Returns the report as a page. With a `profile`, the measured caps on draft length, the page has charts too."""
    parts = []
    if report.answer:
        parts += [f"<p>{escape(line)}</p>" for line in report.answer.advice()]
        parts.append(pages.table(report.answer.table()))
    call = _example_call(next(iter(report.scores.values())))
    styles = sorted({_style(step.corpus) for step in call.steps if step.accepted})
    legend = "".join(f'<span class="{style}">{_SOURCES[style]}</span>' for style in styles)
    parts += [
        f"<h2>One reply</h2><p>From {escape(call.session)}, {escape(call.role)}, turn {call.turn}. Coloured text was "
        "drafted and accepted. The rest took a step for each token.</p>",
        f'<p class="legend">{legend}</p>',
        f"<pre>{''.join(_coloured(call, report.reading.tokenizer))}</pre>",
        "<h2>How this was worked out</h2>",
        *(f"<p>{escape(note)}</p>" for note in report.notes()),
    ]
    return pages.page("AgSpec replay", report.verdict(), [*parts, *(_details(report, profile) if profile else ())])


def _details(report: Report, profile: Profile) -> Iterator[str]:
    name, score = next(iter(report.scores.items()))
    labels = "; ".join(f"{each}: {LABELS[each]}" for each in report.scores)
    if report.loads:
        yield "<h2>Gain by batch size</h2><p>Speed-ups are over plain decoding.</p>"
        yield pages.table(verdict.table(report.loads))
    yield "<h2>Speed-up by policy</h2>"
    yield f"<p>Modelled, not timed: tokens / (steps + {report.cost.per_token:g} &times; drafted tokens).</p>"
    yield charts.bars({each: other.totals().speedup(report.cost) for each, other in report.scores.items()}, "&times;")
    yield f'<p class="note">{escape(labels)}.</p>'
    yield f"<h2>Accept length by role and turn</h2><p>For {name}. A turn is a role's nth call in a session.</p>"
    yield _accept_lengths(score)
    yield "<h2>Survival curves</h2><p>How often at least k retrieved tokens agreed with the log. A dashed line"
    yield f"marks each cap: the last k whose fraction is {profile.break_even:g} or more.</p>"
    yield _survival(profile)


def _accept_lengths(score: Score) -> str:
    by_role = score.by_call(lambda call: call.role)
    largest = sorted(by_role, key=lambda role: -by_role[role].tokens)[: charts.MAX_SERIES]
    points = defaultdict(list)
    for (role, turn), totals in sorted(score.by_call(lambda call: (call.role, call.turn)).items()):
        if turn <= _MAX_TURN:
            points[role].append((turn, totals.accept_len))
    series = {f"{role} ({by_role[role].accept_len:.2f} overall)": points[role] for role in largest}
    return charts.lines(series, "turn", "tokens a step", {})


def _survival(profile: Profile) -> str:
    largest = sorted(profile.curves[ALL].items(), key=lambda item: -item[1].steps)[: charts.MAX_SERIES]
    curves = {f"{'all roles' if role == ALL else role} (cap {curve.cap})": curve for role, curve in largest}
    series = {label: list(enumerate(curve.survival, 1)) for label, curve in curves.items()}
    return charts.lines(series, "k", "share of steps", {label: curve.cap for label, curve in curves.items()})


def _example_call(score: Score) -> CallScore:
    """Returns the call whose accepted tokens came most evenly from the `_SOURCES`, preferring calls that fit."""

    def merit(call: CallScore) -> tuple[bool, float]:
        accepted: dict[int, int] = defaultdict(int)
        for step in call.steps:
            accepted[step.corpus] += step.accepted
        return len(call.call.output) <= _MAX_SHOWN_TOKENS, sum(min(count, 100) ** 0.5 for count in accepted.values())

    return max(score.calls, key=merit)


def _style(corpus: int) -> str:
    return Corpus(corpus).name.lower() if corpus else "drafted"


def _coloured(call: CallScore, tokenizer: Tokenizer) -> Iterator[str]:
    """Yields the reply as HTML. Growing prefixes are decoded, because a character can straddle two steps."""
    output = call.call.output[:-1][:_MAX_SHOWN_TOKENS]
    text = tokenizer.decode(output)
    position = 0
    shown = 0
    for step in call.steps:
        for count, style in ((step.accepted, _style(step.corpus)), (1, "")):
            position += count
            end = len(tokenizer.decode(output[:position]).rstrip("\N{REPLACEMENT CHARACTER}"))
            if end > shown:
                piece = escape(text[shown:end])
                shown = end
                yield f'<span class="{style}">{piece}</span>' if style else piece
        if position >= len(output):
            break
    yield escape(text[shown:])
