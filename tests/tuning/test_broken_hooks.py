"""A bug in one plugin's tuning hook is reported, and stops no search."""

import pytest

import hal
from hal.model import read_model
from hal.plugin import Recipe, UnsupportedError
from hal.storage.cache import Cache
from hal.tuning.target import Lineup, Target


@pytest.fixture
def lineup(fake, doubler, monkeypatch):
    def lineup(backend, hook):
        offers = Target.offers
        monkeypatch.setattr(
            Target,
            "offers",
            lambda self, *rest: hook() if self.plugin.name == "fake" else offers(self, *rest),
        )
        return Lineup(read_model(doubler, Cache(None)), backend, hal.Context(), embeddable=False)

    return lineup


def mistaken():
    return [Recipe("ranges", {}, side_file=".json")]


def declines():
    raise UnsupportedError("it is slow")


def test_the_named_backends_mistake_is_shown(lineup):
    named = lineup("fake", mistaken)
    assert named.offers(one_shape=True) == {"fake": ()}
    assert "with no dot" in named.skipped["fake, its own candidates"]


def test_a_backend_that_is_worth_trying_only_when_named_made_no_mistake(lineup):
    named = lineup("fake", declines)
    assert (named.offers(one_shape=True), named.skipped) == ({"fake": ()}, {})


def test_a_broken_plugin_lends_no_recipes_to_another(lineup):
    other = lineup("onnxruntime", mistaken)
    own = Recipe("own", {})
    assert other.recipes({"onnxruntime": [own]}) == [("onnxruntime", own)]
