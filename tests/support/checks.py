"""Run `specfx check` in this process."""

from specfx.cli.check.checker import Checker
from tests.support.models import random_prompt

PROMPTS = [random_prompt(20), random_prompt(7)]


def check(target, draft=None, prompts=PROMPTS, tokens=12, **settings):
    settings = {"target": target, "draft": draft, "num_draft_tokens": 3, **settings}
    return Checker(lambda _: None).run(settings, prompts, None, tokens)


def faults_of(results):
    return {each.topic: each.text for each in results.faults if each.topic != "cost"}
