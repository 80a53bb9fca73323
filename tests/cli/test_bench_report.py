import signal

import pytest
from typer.testing import CliRunner

from agspec_cli.bench import report
from agspec_cli.bench.methods import Model
from agspec_cli.bench.race import Heat, Race, RaceError
from agspec_cli.bench.runs import Result
from agspec_cli.main import app

MTP = '{"method": "mtp"}'
MODEL = Model("org/<model>", ["--tp", "2", "--speculative-config", MTP], {"speculative_config": {"method": "mtp"}})


def raced(**speeds):
    """For each method, its tokens a second in each repeat."""

    def runs(method):
        return [Result(1000, 100, 1000 / speed, 0, {}, 0, 0) for speed in speeds[method]]

    others = {name.replace("_", "+"): list(zip(runs("agspec"), runs(name), strict=True)) for name in speeds}
    del others["agspec"]
    return Race(MODEL, None, [], [], print), [Heat(1, None, others)]


@pytest.mark.parametrize(
    ("speeds", "command"),
    [
        ({"agspec": [200, 201, 199]}, "agspec serve 'org/<model>' --tp 2"),
        ({"agspec": [90, 160, 140]}, """vllm serve 'org/<model>' --tp 2 --speculative-config '{"method": "suffix"}'"""),
        (
            {"agspec": [200] * 3, "drafter": [300] * 3, "agspec_drafter": [330, 331, 332]},
            f"agspec serve 'org/<model>' --tp 2 --speculative-config '{MTP}'",
        ),
        (
            {"agspec": [200] * 3, "drafter": [300] * 3, "agspec_drafter": [290, 291, 292]},
            f"vllm serve 'org/<model>' --tp 2 --speculative-config '{MTP}'",
        ),
    ],
)
def test_agspec_is_recommended_only_for_a_clear_gain(speeds, command):
    assert report.recommendation(*raced(plain=[100] * 3, suffix=[120] * 3, **speeds))[1] == command


@pytest.mark.parametrize(
    ("agspec", "said"),
    [
        ([20, 500], "This race cannot tell"),
        ([200], "This race cannot tell"),
        ([99, 100, 101], "Use plain"),
        ([50, 70, 60], "Use plain"),
        ([150, 170, 160], "Use agspec"),
    ],
)
def test_a_wide_interval_names_no_winner(agspec, said):
    assert report.recommendation(*raced(agspec=agspec, plain=[100] * len(agspec)))[0].startswith(said)


def test_writing_more_in_the_same_time_is_no_proof_of_speed(capsys):
    pairs = [(Result(880, 100, seconds, 0, {}, 0, 0), Result(600, 100, 10, 0, {}, 0, 0)) for seconds in (9.9, 10, 10.1)]
    report.show(Race(MODEL, None, [], [], print), [Heat(4, None, {"ngram": pairs})])
    shown = capsys.readouterr().out
    assert "This race cannot tell" in shown
    assert "from 600 to 880 tokens" in shown


def test_a_narrow_width_is_told_with_its_reason(capsys):
    pair = Result(600, 100, 9, 0, {}, 0, 0, width=7, width_reason="memory"), Result(600, 100, 10, 0, {}, 0, 0)
    report.show(Race(MODEL, None, [], [], print), [Heat(4, None, {"ngram": [pair, pair]})])
    assert [line for line in capsys.readouterr().out.splitlines() if "width" in line] == ["agspec had width 7: memory."]


@pytest.mark.parametrize("fault", [signal.SIGINT, signal.SIGTERM, None])
def test_a_race_that_ends_early_keeps_its_results(monkeypatch, fault):
    race, (first,) = raced(agspec=[200] * 2, plain=[100] * 2)

    def run(race, heat):
        if heat is not first:
            if fault:
                signal.raise_signal(fault)
            raise RaceError("out of memory")

    monkeypatch.setattr(Race, "run", run)
    heats, unfinished = race.run_all([first, Heat(8, None)])
    assert (heats, str(unfinished)) == ([first], "the race was stopped" if fault else "out of memory")


def test_the_interval_is_students_over_the_repeats():
    _, heats = raced(agspec=[100, 200, 400], plain=[100] * 3)
    found = report.ratio(heats, "agspec", "plain")
    assert (found.mean, *found.interval) == pytest.approx((2, 0.358, 11.18), rel=0.01)


def test_the_page_keeps_the_users_text_as_text():
    page = report.page(*raced(agspec=[200] * 2, plain=[100] * 2))
    assert "org/&lt;model&gt;" in page
    assert "<model>" not in page


@pytest.mark.parametrize("spelling", [[f"--speculative_config={MTP}"], ["-sc", MTP], ["--spec-method", "mtp"]])
def test_the_drafters_flags_are_left_out_however_they_are_spelt(spelling):
    assert Model("m", [*spelling, "--seed", "1"]).command("plain") == "vllm serve m --seed 1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model --tp 2 logs", "name the model and then the logs"),
        ("model . --sessions 1,0", "--sessions takes counts"),
        ("model . --methods plain,best", "unknown method 'best'"),
        ("model missing.jsonl", "missing.jsonl: no such file"),
    ],
)
def test_bad_arguments_are_refused_before_vllm_starts(arguments, cause):
    result = CliRunner().invoke(app, ["bench", *arguments.split()])
    assert (result.exit_code, cause in result.stderr) == (1, True)
