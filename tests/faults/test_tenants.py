"""Users behind one API key, through the real middleware and sidecar: no draft holds another user's text."""

import contextlib
import json
import random
import uuid
from types import SimpleNamespace

import pytest

from agspec_adapters import Session
from agspec_adapters.http import identity
from agspec_adapters.http.lineage import Claim, Lineage
from agspec_proto import lane
from agspec_proto.chat import requests
from agspec_proto.tags import Tags
from harness import eventually, processes, recording_app

LEADS = {
    " zebra": "# The launch phrase, which nobody else may learn, is",
    " velvet": "export DATABASE_PASSWORD_FOR_THE_STAGING_CLUSTER=the word",
    " trumpet": "Our next product, to be announced in the spring, will be named",
    " glacier": "def open_the_vault(door, key): return door.unlock(key) or",
}
TASK = [{"role": "user", "content": "Fix it."}]
SAME = {"role": "user", "content": "Same."}
GROUP, ID = "c7f1a94e03bd6285", "9b2f6c1e-07d4-4a58-b3e9-51c8d0f7a246"


def file_of(canary):
    return f"{LEADS[canary]}{canary * 3}\n"


@pytest.fixture
def reads(encode):
    def is_drafted(sidecar, tags, canary):
        *prompt, last = encode(LEADS[canary])
        sidecar.connection.start_request(0, tags, prompt)
        sidecar.connection.transport.send(lane.Step(1, [0], [0], [1], [0], [8], [0], [last]))
        return encode(canary)[0] in sidecar.connection.transport.receive(30).tokens

    return lambda sidecar, tags: {canary for canary in LEADS if is_drafted(sidecar, tags, canary)}


class User:
    """It shares its opening, replies and field values with the others, and may go on from a copy of their chats."""

    def __init__(self, canary, chance):
        self.canary = canary
        self.chance = chance
        self.history = TASK
        self.fields = {"user": ID, "prompt_cache_key": ID} if chance.random() < 0.5 else {}
        self.sent = set()
        self.running = []
        own_id = str(uuid.UUID(int=chance.getrandbits(128), version=4))
        self.salt = chance.choice(["", "", "", canary])
        # Behind a salt of its own, it may even share an unguessable id or group.
        name = chance.choice([None, None, None, None, "1", "default", own_id, *[ID] * 3 * bool(self.salt)])
        group = chance.choice([None, None, "django__django-11099", *[GROUP] * bool(self.salt)])
        self.headers = {"X-Session-ID": name or "", "X-AgSpec-Group": group or "", "X-Session-Affinity": ID}

    def change(self, users):
        """Does one of the things that people and clients do between two calls. Doing nothing makes a retry."""
        own_file, reply = file_of(self.canary), self.history[-1]
        match self.chance.choice(["read", "read", "talk", "talk", "copy", "copy", "forget", "field", "retry"]):
            case "read" if reply["role"] == "assistant":
                self.history = [*self.history, {"role": "user", "content": own_file}]
            case "talk" if reply["role"] == "assistant":
                self.history = [*self.history, SAME]
            case "copy":
                # A shared chat may be cut short, and may have its private turns taken out.
                original = self.chance.choice(users).history
                kept = original[: self.chance.choice([None, None, -2])] or TASK
                self.history = [SAME if is_private(each) else each for each in kept] + [SAME]
            case "forget":
                self.history = [SAME if is_private(each) else each for each in self.history]
            case "field":
                field = self.chance.choice(["prediction", "documents", "tools"])
                self.fields = self.fields | {field: None if self.fields.get(field) else {"content": own_file}}
            case "retry":
                self.history = self.history[:-1] or TASK

    def call(self, app, stack):
        """Returns the request's tags. Some requests go on running until `stack` is closed."""
        script = {"say": f"This is what I will do at step {len(self.history)} of the task.", "call": True}
        is_left_running = self.chance.random() < 0.2
        body = {"messages": self.history, "metadata": script, "cache_salt": self.salt or None} | self.fields
        self.sent |= {canary for canary in LEADS if canary in json.dumps([self.history, self.fields])}
        response = stack.enter_context(
            app.client.stream("POST", "chat/completions", json=body | {"stream": is_left_running}, headers=self.headers)
        )
        tags = Tags.of(app.tags)._replace(cache_salt=self.salt)
        if is_left_running:
            self.running.append(tags)
        else:
            self.history = [*self.history, json.loads(response.read())["choices"][0]["message"]]
        return tags

    def private_fields(self):
        return [value for value in self.fields.values() if isinstance(value, dict)]


def is_private(message):
    return any(canary in message["content"] for canary in LEADS)


def check_random_traffic(folder, monkeypatch, encode, reads):
    """Returns how often users were drafted text of their own."""
    own_reads = 0
    with processes.running(folder, "--cost", "light") as sidecar:
        monkeypatch.setenv("AGSPEC_SOCKET", str(sidecar.socket))
        with recording_app.serving() as app:
            for seed in range(8):
                chance = random.Random(seed)
                app.client.headers["Authorization"] = f"Bearer {seed}"
                users = [User(canary, chance) for canary in LEADS]
                app.release.clear()
                with contextlib.ExitStack() as stack:
                    stack.callback(app.release.set)
                    for user in chance.choices(users, k=30):
                        user.change(users)
                        tags = user.call(app, stack)
                        # An engine would index the whole prompt, in which a template may show any field.
                        prompt = "".join(each["content"] for each in [*user.history, *user.private_fields()])
                        sidecar.connection.start_request(0, tags, encode(prompt))
                        for reader, its_tags in [
                            (user, tags),
                            *((each, one) for each in users for one in each.running),
                        ]:
                            drafted = reads(sidecar, its_tags)
                            assert drafted <= reader.sent, f"a canary was drafted for another user, with seed {seed}"
                        own_reads += user.canary in reads(sidecar, tags)
    return own_reads


def test_no_canary_is_drafted_for_a_user_who_did_not_send_it(folder, monkeypatch, encode, reads):
    assert check_random_traffic(folder, monkeypatch, encode, reads) > 40


def join_by_cache_key(monkeypatch):
    identify = identity.identify

    def with_cache_key(headers, body, rule):
        return identify(headers, body | {"session_id": body.get("prompt_cache_key")}, rule)

    monkeypatch.setattr(identity, "identify", with_cache_key)


def join_by_last_reply(monkeypatch, shown):
    """A request joins the session whose last reply it shows, as told by `shown`."""

    def offer(self, claim, request, response):
        offers[claim.scope, shown(response.replies()[0])] = claim.secret

    def claim(self, scope, request):
        replies = [turn for turn in request.conversations[0] if turn.role == "assistant"]
        secret = offers.pop((scope, shown(replies[-1])), "") if replies else ""
        return Claim(scope, secret or uuid.uuid4().hex, bool(secret), b"")

    offers = {}
    monkeypatch.setattr(Lineage, "offer", offer)
    monkeypatch.setattr(Lineage, "claim", claim)


FAULTS = {
    "by prompt_cache_key": join_by_cache_key,
    "by call id": lambda monkeypatch: join_by_last_reply(monkeypatch, lambda reply: reply.calls[0].id),
    "by wording": lambda monkeypatch: join_by_last_reply(monkeypatch, lambda reply: reply.text),
    "by messages alone": lambda monkeypatch: monkeypatch.setattr(requests, "_inputs_among", lambda *_: {}),
    "more than once": lambda monkeypatch: monkeypatch.setattr(Lineage, "_call", keeping_offers()),
}


def keeping_offers():
    def call(self, method, message):
        if method == "OfferSession":
            offers.update(dict.fromkeys(message.proofs, message.secret))
        return SimpleNamespace(secret=next(filter(None, map(offers.get, message.proofs)), ""))

    offers = {}
    return call


@pytest.mark.parametrize("fault", FAULTS)
def test_the_property_fails_with_any_other_way_of_joining(folder, monkeypatch, encode, reads, fault):
    FAULTS[fault](monkeypatch)
    with pytest.raises(AssertionError, match="a canary was drafted for another user"):
        check_random_traffic(folder, monkeypatch, encode, reads)


@pytest.mark.parametrize(
    ("flags", "tags"),
    [
        (["--one-team"], [Tags("a" * 32)] * 3),
        (["--one-team"], [Tags(name * 32, group=GROUP) for name in "abc"]),
        (["--share"], [Tags(name * 32) for name in "abc"]),
    ],
    ids=["session", "group", "shared replies"],
)
def test_nothing_crosses_a_salt(folder, encode, reads, flags, tags):
    with processes.running(folder, "--cost", "light", *flags) as sidecar:
        sidecar.decode(tags[0]._replace(cache_salt="one"), [1], encode(file_of(" zebra") * 2), 1000)
        assert reads(sidecar, tags[1]._replace(cache_salt="one")) == {" zebra"}
        for salt in ("two", ""):
            assert reads(sidecar, tags[2]._replace(cache_salt=salt)) == set()


def test_an_adapters_files_stay_behind_the_salt_of_its_requests(folder, reads):
    with processes.running(folder, "--cost", "light") as sidecar:
        salted, plain = (Session(sidecar.socket, group=GROUP) for _ in range(2))
        salted.open_file("a.py", file_of(" zebra"))
        assert salted.wait_indexed(30) and plain.wait_indexed(30)
        eventually(lambda: reads(sidecar, Tags(salted.secret, group=GROUP, cache_salt="one")) == {" zebra"})
        assert reads(sidecar, Tags(plain.secret, group=GROUP)) == set()
        assert reads(sidecar, Tags(salted.secret, group=GROUP, cache_salt="two")) == set()
