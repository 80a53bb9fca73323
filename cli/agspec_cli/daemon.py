"""Implements `agspec-sidecar run`, which serves drafts until a signal stops it."""

import signal
import threading

from agspec_cli.policy import serving_policy
from agspec_cli.processes import stop_signals
from agspec_core.corpora.global_corpus import CorpusFile
from agspec_core.policies.profile import Profile
from agspec_core.text.tokenizer import load_tokenizer
from agspec_proto.errors import UserError
from agspec_proto.lineage.joining import Rule
from agspec_proto.settings import Settings
from agspec_sidecar import daemon
from agspec_sidecar.observability import logs
from agspec_sidecar.rpc.access import Tcp
from agspec_sidecar.store.limits import Limits


def run(settings: Settings) -> None:
    logs.configure()
    stop = threading.Event()
    config = _config(settings)
    for number in stop_signals():
        signal.signal(number, lambda *_: stop.set())
    daemon.run(config, stop)


def _config(settings: Settings) -> daemon.Config:
    if settings.share_file and not settings.share:
        raise UserError("--share-file needs --share")
    profile = Profile.read(settings.profile) if settings.profile else None
    corpus = CorpusFile(settings.corpus) if settings.corpus else None
    policy, index_kind = serving_policy(settings, profile, corpus.index if corpus else None)
    sharing = None
    if settings.share:
        sharing = daemon.Sharing(settings.share_bytes, settings.share_file, settings.freeze_weights)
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
        sharing=sharing,
    )
