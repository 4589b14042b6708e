import pytest

import graphs
import hal
from hal.runtime.remote import reuse_workers


@pytest.fixture(scope="module")
def run():
    """Gives a graph's output `y`. Verification is off, so that it can't be what finds a fault."""

    def run(text, feeds, context=None, **weights):
        context = hal.Context(verify=False, **(context or {}))
        with hal.load(graphs.model(text, **weights), "openvino", context) as session:
            return session.run(feeds)["y"]

    with reuse_workers():
        yield run
