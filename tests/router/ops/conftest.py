import pytest

from baton.router.cluster import Cluster
from baton.router.intake.keys import Keys
from baton.router.ops.routes import add_routes
from tests.router.front.fake import make_service, serving
from tests.router.ops.stories import Story
from tests.support.schedulers import resolved

KEY = "sesame"


@pytest.fixture
def story():
    story = Story()
    story.arrive(0)
    return story


@pytest.fixture
def front(tiny_model):
    """The HTTP front with an API key, our routes on a cluster that has no pipeline yet, and a scripted chat."""
    with serving(make_service(tiny_model, keys=Keys((KEY,)))) as front:
        front.cluster = Cluster(resolved(), max_queued=8)
        front.key = KEY
        front.http.headers["Authorization"] = f"Bearer {KEY}"
        add_routes(front.app, front.cluster, "tiny")
        yield front
