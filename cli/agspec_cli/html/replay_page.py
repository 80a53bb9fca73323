"""A replay as one self-contained page. It has no scripts, and all text from logs is escaped."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from html import escape

from agspec_cli.html import charts, pages
from agspec_core.corpora.live import Corpus
from agspec_core.offline.replay import verdict
from agspec_core.offline.replay.labels import LABELS
from agspec_core.offline.replay.score import CallScore, Score
from agspec_core.policies.cost import Cost
from agspec_core.policies.profile import ALL, Profile
from agspec_core.text.tokenizer import Tokenizer

_MAX_TURN = 40
_MAX_SHOWN_TOKENS = 1500


def page(
    lead: str,
    loads: list[verdict.Load],
    notes: list[str],
    scores: Mapping[str, Score],
    cost: Cost,
    profile: Profile,
    tokenizer: Tokenizer,
) -> str:
    """The first policy is shown in detail."""
    name, score = next(iter(scores.items()))
    labels = "; ".join(f"{each}: {LABELS[each]}" for each in scores)
    call = _telling_call(score)
    styles = sorted({_style(step.corpus) for step in call.steps if step.accepted})
    by_load = f"<h2>Gain by batch size</h2><p>Speed-ups are over plain decoding.</p>{pages.table(verdict.table(loads))}"
    return pages.page(
        "AgSpec replay",
        lead,
        [
            *(f"<p>{escape(note)}</p>" for note in notes),
            by_load if loads else "",
            "<h2>Speed-up by policy</h2>",
            f"<p>Modelled, not timed: tokens / (steps + {cost.per_token:g} &times; drafted tokens).</p>",
            charts.bars({each: other.totals().speedup(cost) for each, other in scores.items()}, "&times;"),
            f'<p class="note">{escape(labels)}.</p>',
            f"<h2>Accept length by role and turn</h2><p>For {name}. A turn is a role's nth call in a session.</p>",
            _accept_lengths(score),
            "<h2>Survival curves</h2><p>How often at least k retrieved tokens agreed with the log. A dashed "
            f"line marks each cap: the last k whose fraction is {profile.break_even:g} or more.</p>",
            _survival(profile),
            f"<h2>One call</h2><p>{escape(call.session)}, {escape(call.role)}, turn {call.turn}. "
            "Plain text was decoded one token a step.</p>",
            '<p class="legend">' + "".join(f'<span class="{style}">{style}</span>' for style in styles) + "</p>",
            f"<pre>{''.join(_coloured(call, tokenizer))}</pre>",
        ],
    )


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


def _telling_call(score: Score) -> CallScore:
    """Of the calls that fit the page, the one that drew most evenly on the corpora."""

    def merit(call: CallScore) -> tuple[bool, float]:
        accepted: dict[int, int] = defaultdict(int)
        for step in call.steps:
            accepted[step.corpus] += step.accepted
        return len(call.call.output) <= _MAX_SHOWN_TOKENS, sum(min(count, 100) ** 0.5 for count in accepted.values())

    return max(score.calls, key=merit)


def _style(corpus: int) -> str:
    return Corpus(corpus).name.lower() if corpus else "drafted"


def _coloured(call: CallScore, tokenizer: Tokenizer) -> Iterator[str]:
    """Decodes growing prefixes, because a character can straddle two steps."""
    output = call.call.output[:-1][:_MAX_SHOWN_TOKENS]
    text = tokenizer.decode(output)
    position = shown = 0
    for step in call.steps:
        for count, style in ((step.accepted, _style(step.corpus)), (1, "")):
            position += count
            end = len(tokenizer.decode(output[:position]).rstrip("\N{REPLACEMENT CHARACTER}"))
            if end > shown:
                piece, shown = escape(text[shown:end]), end
                yield f'<span class="{style}">{piece}</span>' if style else piece
        if position >= len(output):
            break
    yield escape(text[shown:])
