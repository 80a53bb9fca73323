"""The `agspec-sidecar` command."""

import signal
import threading
from dataclasses import replace

from agspec_cli import options, status
from agspec_cli.app import fail, new_app
from agspec_cli.processes import stop_signals
from agspec_core import _native
from agspec_core.corpora.global_corpus import CorpusFile
from agspec_core.policies import adaptive
from agspec_core.policies.cost import LOADED
from agspec_core.policies.paper import settings_for
from agspec_core.policies.profile import Profile
from agspec_core.text.tokenizer import TokenizerError, load_tokenizer
from agspec_proto.endpoints import AddressError
from agspec_proto.files.text import FileError
from agspec_proto.lineage.joining import Rule
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import Reader
from agspec_sidecar import daemon
from agspec_sidecar.observability import logs
from agspec_sidecar.rpc.access import Tcp
from agspec_sidecar.store.limits import Limits

app = new_app("Operate the AgSpec sidecar.")


@app.command()
@options.with_settings(*(setting.name for setting in Settings.declared(Reader.SIDECAR)))
def run(settings: Settings) -> None:
    """Index sessions and serve drafts, until SIGINT, SIGTERM or SIGHUP."""
    logs.configure()
    stop = threading.Event()
    try:
        config = _config(settings)
        for number in stop_signals():
            signal.signal(number, lambda *_: stop.set())
        daemon.run(config, stop)
    except (AddressError, FileError, TokenizerError) as error:
        fail(error)


def _config(settings: Settings) -> daemon.Config:
    if settings.share_file and not settings.share:
        fail("--share-file needs --share")
    profile = Profile.read(settings.profile) if settings.profile else None
    corpus = CorpusFile(settings.corpus) if settings.corpus else None
    policy, index_kind = _policy(settings, profile, corpus.index if corpus else None)
    return daemon.Config(
        socket=settings.socket,
        engine_socket=settings.engine_address,
        tcp=Tcp(settings.tcp, settings.tls_cert, settings.tls_key, settings.token_file) if settings.tcp else None,
        metrics=settings.metrics,
        watch=settings.watch,
        rule=Rule(settings.one_team),
        limits=Limits.of(settings),
        tokenizer=load_tokenizer(settings.tokenizer) if settings.tokenizer else None,
        index_kind=index_kind,
        corpus=corpus,
        profile=profile,
        policy=policy,
        state=settings.state,
        sharing=daemon.Sharing(settings.share_bytes, settings.share_file, settings.freeze_weights)
        if settings.share
        else None,
    )


def _policy(
    settings: Settings, profile: Profile | None, corpus: _native.GlobalCorpus | None
) -> tuple[_native.Policy, _native.IndexKind]:
    cost, frozen = options.cost_of(settings), settings.freeze_weights
    if settings.policy == "paper" or (settings.policy is None and (profile or settings.index)):
        if settings.share:
            fail("--share is for the policy `adaptive`; remove --policy paper, --profile and --index")
        paper = settings_for(cost or (profile.cost if profile else LOADED), profiled=profile is not None)
        paper = replace(paper, cap=settings.cap or paper.cap, rate=0 if frozen else paper.rate)
        return paper.policy(corpus), options.index_of(settings)
    if profile or settings.index == "suffix":
        fail("--profile and --index are for --policy paper; `adaptive` has its own lengths and index")
    return adaptive.policy(cost, corpus, settings.cap, frozen=frozen), adaptive.INDEX


app.command()(status.status)
app.command()(status.drafting)

if __name__ == "__main__":
    app()
