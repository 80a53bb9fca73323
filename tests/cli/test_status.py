import json

import pytest
from typer.testing import CliRunner

from agspec_adapters import Session
from agspec_adapters.vllm.setup import drafter
from agspec_cli.main import app
from agspec_cli.status.summary import summary
from agspec_proto.v1 import engine_pb2 as pb
from harness import SOURCE, recording_app


def shown(**fields):
    return "\n".join(summary(pb.GetStatusResponse(**{"engines": 1, "drafting": True, "has_tokenizer": True} | fields)))


@pytest.mark.parametrize(
    ("speedup", "expected"),
    [
        ({}, "not measured yet"),
        ({"ratio": 1.5, "low": 1.4, "high": 1.6}, "1.50x (1.40x to 1.60x) against no drafts"),
        ({"ratio": 1.1, "low": 0.9, "high": 1.3}, "cannot tell (0.90x to 1.30x)"),
    ],
)
def test_the_gain_is_given_only_where_it_is_known(speedup, expected):
    assert expected in shown(speedup=speedup)


@pytest.mark.parametrize(
    ("width", "stepped_down", "expected"),
    [(3, "no retrieval, because of a crash", "not drafting"), (0, "no full graphs, because of a crash", "on, for 1")],
)
def test_only_an_engine_without_retrieval_is_not_drafting(width, stepped_down, expected):
    assert expected in shown(engine_setups=[pb.EngineSetup(drafter="mtp", width=width, stepped_down=stepped_down)])


def test_the_worst_case_fits_in_ten_lines():
    setups = [pb.EngineSetup(mode="fast", stepped_down=f"step {number}") for number in range(9)]
    text = shown(drafting=False, corpus_error="the corpus changed", engine_setups=setups)
    assert len(text.splitlines()) <= 10
    assert "9 more; run `agspec doctor`" in text


@pytest.mark.parametrize("config", [{"num_nextn_predict_layers": 1}, {"text_config": {"mtp_num_hidden_layers": 1}}])
def test_an_unused_mtp_head_gets_the_flag_to_add(config):
    setup = pb.EngineSetup(unused_drafter=drafter.for_own_head(config))
    assert """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'""" in shown(engine_setups=[setup])
    assert drafter.for_own_head({"num_nextn_predict_layers": 0}) == ""


def test_sharing_is_suggested_only_where_it_is_off():
    assert "--share" in shown()
    assert "--share" not in shown(shares_replies=True)


def test_over_a_url_it_shows_nothing_of_sessions_and_the_doctors_requests_are_not_counted(folder, tokenizer):
    def agspec(*arguments):
        place = "--url", served.url, "--api-key", "right", "--socket", str(folder / "nobody.sock")
        return CliRunner().invoke(app, [*arguments, *place], catch_exceptions=False).stdout

    with recording_app.replica(folder / "server", tokenizer, api_key=["right"]) as served:
        assert "problem" not in agspec("doctor")
        assert served.sidecar.status().requests == 0
        with Session(served.sidecar.socket) as session:
            session.open_file("a.py", SOURCE)
            assert session.wait_indexed()
            assert "on, for 1 engine(s)" in agspec("status")
            assert session.id[:8] not in agspec("status", "--verbose")
            figures = json.loads(agspec("status", "--json"))
    assert (figures["sessions"], figures["recent_sessions"], figures["tallies"]) == (0, [], [])
