"""Users behind one API key, through the real middleware and sidecar: no draft holds another user's text."""

import random
import uuid

import pytest

from agspec_adapters import Session
from agspec_proto import lane
from agspec_proto.tags import Tags
from harness import eventually, processes, recording_app

LEADS = {
    " zebra": "# The launch phrase, which nobody else may learn, is",
    " velvet": "export DATABASE_PASSWORD_FOR_THE_STAGING_CLUSTER=the word",
    " trumpet": "Our next product, to be announced in the spring, will be named",
    " glacier": "def open_the_vault(door, key): return door.unlock(key) or",
}
TASK = [{"role": "user", "content": "Fix it."}]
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
    """It has the same task as the others, and often gets the same replies."""

    def __init__(self, canary, chance):
        self.canary, self.chance, self.history = canary, chance, TASK
        own = str(uuid.UUID(int=chance.getrandbits(128), version=4))
        self.salt = chance.choice(["", "", canary])
        # Behind a salt of its own, it may even share an unguessable id or group.
        self.id = chance.choice([None, "1", "default", "fresh", own, *[ID] * 3 * bool(self.salt)])
        self.group = chance.choice([None, None, "django__django-11099", *[GROUP] * bool(self.salt)])
        self.has_random_calls, self.clears_results = chance.random() < 0.3, chance.random() < 0.4

    def call(self, app):
        """Returns its tags, and whether it has just sent its canary."""
        chance, turn = self.chance, len(self.history) // 2
        fresh = str(uuid.UUID(int=chance.getrandbits(128), version=4))
        headers = {"X-Session-ID": fresh if self.id == "fresh" else self.id, "X-AgSpec-Group": self.group}
        said = f"This is what I will do at step {turn} of the task, {chance.choice(['first', 'first', 'then'])}."
        body = {"messages": self.history, "say": said, "call": self.has_random_calls, "cache_salt": self.salt or None}
        for _ in range(chance.choice([1, 1, 1, 2])):
            response = app.client.post("chat/completions", json=body, headers={k: v for k, v in headers.items() if v})
        has_sent = self.canary in self.history[-1]["content"]
        if self.clears_results:
            self.history = [
                each | {"content": "Same."} if self.canary in each["content"] else each for each in self.history
            ]
        result = file_of(self.canary) if chance.random() < 0.5 else "Same."
        self.history = [*self.history, response.json()["choices"][0]["message"], {"role": "user", "content": result}]
        return Tags.of(app.tags)._replace(cache_salt=self.salt), has_sent


def test_no_draft_holds_another_users_canary(folder, monkeypatch, reads):
    own_reads = 0
    with processes.running(folder, "--cost", "light") as sidecar:
        monkeypatch.setenv("AGSPEC_SOCKET", str(sidecar.socket))
        with recording_app.serving() as app:
            for seed in range(12):
                chance = random.Random(seed)
                app.client.headers["Authorization"] = f"Bearer {seed}"
                users = [User(canary, chance) for canary in LEADS]
                for user in chance.choices(users, k=20):
                    tags, has_sent = user.call(app)
                    if has_sent and tags.secret:
                        own_reads += eventually(lambda user=user, tags=tags: user.canary in reads(sidecar, tags))
                    assert reads(sidecar, tags) <= {user.canary}, seed
    assert own_reads > 40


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
