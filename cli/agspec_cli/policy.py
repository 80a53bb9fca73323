"""Reads the settings that choose between the two drafting policies, `adaptive` and `paper`.

Only `adaptive` can share replies between sessions. Only `paper` takes a profile, which holds draft lengths that were
measured on logs, or a choice of index: `sam` is a suffix automaton, and `suffix` a suffix tree.
"""

from dataclasses import replace

from agspec_core import _native
from agspec_core.policies import adaptive
from agspec_core.policies.cost import LOADED, Cost, parse_cost
from agspec_core.policies.paper import settings_for
from agspec_core.policies.profile import Profile
from agspec_proto.errors import UserError
from agspec_proto.settings import Settings


def cost_of(settings: Settings) -> Cost | None:
    """Returns the time that verifying a drafted token takes, if the user has fixed it. LOADED is a busy engine's."""
    return parse_cost(settings.cost) if settings.cost else None


def index_of(settings: Settings) -> _native.IndexKind:
    return _native.IndexKind[settings.index or "sam"]


def serving_policy(
    settings: Settings, profile: Profile | None, corpus: _native.GlobalCorpus | None
) -> tuple[_native.Policy, _native.IndexKind]:
    cost = cost_of(settings)
    frozen = settings.freeze_weights
    if settings.policy == "paper" or (settings.policy is None and (profile or settings.index)):
        if settings.share:
            raise UserError("--share is for the policy `adaptive`; remove --policy paper, --profile and --index")
        paper = settings_for(cost or (profile.cost if profile else LOADED), profiled=profile is not None)
        paper = replace(paper, cap=settings.cap or paper.cap, rate=0 if frozen else paper.rate)
        return paper.policy(corpus), index_of(settings)
    if profile or settings.index == "suffix":
        raise UserError("--profile and --index are for --policy paper; `adaptive` has its own lengths and index")
    return adaptive.policy(cost, corpus, settings.cap, frozen=frozen), adaptive.INDEX
