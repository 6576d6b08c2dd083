import pytest

from tests.support import shared_servers

_HAS_FAILED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption("--every-kill", action="store_true", help="each signal, phase, stage and transport, and each line")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.session.stash[_HAS_FAILED] = True
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    if item.session.stash.get(_HAS_FAILED, False):
        item.session.stash[_HAS_FAILED] = False
        shared_servers.renew()
    with shared_servers.watching():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with shared_servers.watching():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    with shared_servers.watching():
        return (yield)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from benchmarks.harness.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def cluster(tiny_model):
    """Two prefill stages into one decode stage, shared by every test that leaves it as it found it."""
    from benchmarks.harness.cluster import Server

    flags = ["--kv-cache-dtype", "float32", "--chunked-prefill-size", 16, "--local-prefill-tokens", 0]
    with Server(tiny_model, *flags, "--grpc-port", 0) as server:
        yield server
