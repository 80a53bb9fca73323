import base64
import random
import uuid

import pytest

from agspec_proto.lineage.randomness import is_unguessable

TYPED = """1 default test my-session-id django__django-11099 rollout-00000000000000000017 1735689600123456789
2026-12-29T20:39:08.123456 0123456789abcdef0123456789abcdef deadbeefdeadbeefdeadbeef a1b2c3d4e5f6a7b8c9d0
FixTheLoginPageForSafari2 getUserByIdAndOrganizationName /home/ann/projects/MyApp/src/main.py
00000000-0000-4000-8000-000000000001 12345678-1234-4234-8234-123456789012 qwertyuiopasdfghjklzxcvbnm
instance_ansible__ansible-0ea40e09d1b35bcb69ff4d9cecf3d0defa4b36e8"""


@pytest.mark.parametrize("name", [*TYPED.split(), str(uuid.uuid5(uuid.NAMESPACE_URL, "a task"))])
def test_what_a_person_could_type_or_work_out_is_guessable(name):
    assert not is_unguessable(name)


@pytest.mark.parametrize(
    ("spell", "share"),
    [
        (lambda data: str(uuid.UUID(bytes=data[:16], version=4)), 1),
        (lambda data: f"run-7/{data[:16].hex()}", 1),
        (lambda data: data[:8].hex(), 0.99),
        (lambda data: base64.urlsafe_b64encode(data).decode(), 0.99),
    ],
)
def test_what_generators_make_is_not(spell, share):
    chance = random.Random(0)
    assert sum(is_unguessable(spell(chance.randbytes(24))) for _ in range(1000)) >= 1000 * share
