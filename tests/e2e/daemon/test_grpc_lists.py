"""Every List call is paged and filtered in the same way."""

import contextlib
import os

import grpc
import pytest
from google.protobuf import json_format

from control import Control
from ctl import LONG_WAIT, claim, wait_for_waiters
from harness import Daemon, MiB, wait_until
from raw_session import Holder, Session, group, message

SERVICE = message("Pool").DESCRIPTOR.file.services_by_name["Allocator"]
LISTS = [method.name for method in SERVICE.methods if method.name.startswith("List")]


def fields_of(method):
    return message(f"{method}Request").DESCRIPTOR.fields_by_name


# The history's last three are no plain matches, and test_ctl_history.py has them.
OTHERS = {"page_size", "page_token", "kinds", "since", "min_duration"}
FILTERS = [(method, name) for method in LISTS for name in fields_of(method) if name not in OTHERS]


class Api:
    def __init__(self, control):
        self._control = control

    def page(self, method, **request):
        """Its items, less what changes by itself, and the next token."""
        response = self._control.call(method, f"{method}Response", **request)
        moving = {"ttl_remaining", "waited", "timeout_remaining", "explanation", "duration"}
        moving.add("processes")
        field = response.DESCRIPTOR.fields_by_number[1].name
        items = [
            json_format.MessageToDict(item, preserving_proto_field_name=True)
            for item in getattr(response, field)
        ]
        return [
            {k: v for k, v in item.items() if k not in moving} for item in items
        ], response.next_page_token

    def pages(self, method, **request):
        pages, token = [], ""
        while not pages or token:
            items, token = self.page(method, page_token=token, **request)
            pages.append(items)
        return pages


def report_regions(session, *places):
    regions = [
        {"label": group(id=id, job=job), "pool": pool, "size_bytes": MiB}
        for id, (pool, job) in enumerate(places, start=21)
    ]
    session.call(heartbeat={"regions": regions})


@pytest.fixture(scope="module")
def api():
    """Of a daemon that has at least three of everything, differing in each field of a filter."""
    with contextlib.ExitStack() as stack:
        flags = ["--host-limit", "64M", "--gpu-limit", "64M", "--lease-ttl", "10m"]
        daemon = stack.enter_context(Daemon(*flags, sim=True))
        host, gpu, spare = (pool["name"] for pool in daemon.pools())
        mine = stack.enter_context(Session(daemon.client_socket))
        other = stack.enter_context(
            Holder(daemon.client_socket, uid=4242 if os.geteuid() == 0 else None)
        )
        mine.open_gpu(gpu)
        places = [(mine, host, "a"), (other, host, "a"), (mine, gpu, "b"), (other, host, "b")]
        for id, (session, pool, job) in enumerate(places, start=1):
            slab = session.lease(2 * MiB, pool, group=group(id=id, job=job))
        daemon.ctl("revoke", slab.id)
        claim(mine, MiB)
        report_regions(mine, (host, "a"), (gpu, "b"))
        other.do(report_regions, (host, "a"), (host, "b"))
        for id, (session, pool, job) in enumerate(places, start=11):
            session.ask(64 * MiB, pool, group=group(id=id, job=job), timeout_ms=LONG_WAIT)
        wait_for_waiters(daemon, len(places))
        for tenant in ("uid:1", "uid:2"):
            daemon.ctl("quota", "set", tenant, "1M", "--pool", "host", "--pool", "gpu")
        for pair in (("uid:1", "uid:2"), ("uid:2", "uid:3"), ("uid:1", "uid:4")):
            daemon.ctl("share", "add", *pair)
        daemon.ctl("drain", spare)
        api = Api(stack.enter_context(Control(daemon)))
        wait_until(
            lambda: len(api.page("ListHistory", kinds=["HISTORY_KIND_WAIT"])[0]) == len(places)
        )
        yield api


def values_of(method, item, name):
    """The values of the filter `name` that must match `item`."""
    if name == "pid" and method == "ListLeases":
        return {holder["pid"] for holder in item.get("holders", [])}
    keys = {("ListPools", "pool"): ["name"], ("ListShares", "tenant"): ["tenant", "other_tenant"]}
    return {item[key] for key in keys.get((method, name), [name]) if key in item}


@pytest.mark.parametrize("method", LISTS)
@pytest.mark.parametrize("size", [1, 2])
def test_pages_add_up_to_the_whole_list_in_order(api, method, size):
    [everything] = api.pages(method)
    assert len(everything) >= (2 if method == "ListCards" else 3)  # There are two GPUs.
    expected = [everything[start : start + size] for start in range(0, len(everything), size)]
    assert api.pages(method, page_size=size) == expected


@pytest.mark.parametrize(("method", "name"), FILTERS)
def test_filter_gives_exactly_its_matches_across_pages(api, method, name):
    [everything] = api.pages(method)
    values = set().union(*(values_of(method, item, name) for item in everything))
    if len(values) < 2 and name == "tenant" and os.geteuid() != 0:
        pytest.skip("needs a second user")
    assert len(values) >= 2
    for value in values:
        matches = [item for item in everything if value in values_of(method, item, name)]
        assert api.pages(method, page_size=1, **{name: value}) == [[item] for item in matches]


@pytest.mark.parametrize("method", ["ListLeases", "ListWaiters", "ListGroups"])
def test_filters_must_all_match(api, method):
    [[item]] = api.pages(method, pool="host", job="b")
    assert (item["pool"], item["job"]) == ("host", "b")
    assert api.pages(method, pool="host", job="nobody's") == [[]]


@pytest.mark.parametrize("method", LISTS)
def test_bad_page_or_pool_is_refused(api, method):
    cases = [({"page_size": -1}, "INVALID_ARGUMENT"), ({"page_token": "1x"}, "INVALID_ARGUMENT")]
    if "pool" in fields_of(method):
        cases.append(({"pool": "GPU-0"}, "NOT_FOUND"))
    for request, code in cases:
        with pytest.raises(grpc.RpcError) as caught:
            api.page(method, **request)
        assert caught.value.code().name == code, request
