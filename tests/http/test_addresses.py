"""The guard on addresses. `network` stands in for DNS, and only records other connections."""

import socket

import pytest

from tests.http.direct import send, send_all
from toolcell import Http
from toolcell._http import addresses
from toolcell._http.connections import resolve

PUBLIC = ["93.184.215.14", "1.1.1.1", "2606:4700::1111", "::ffff:1.1.1.1", "64:ff9b::101:101"]
NOT_PUBLIC = [
    *["127.0.0.1", "127.255.0.3", "0.0.0.0", "0.1.2.3", "10.0.0.1", "172.31.0.1", "192.168.1.1"],
    *["169.254.169.254", "169.254.170.2", "100.100.100.200", "168.63.129.16", "192.0.0.192"],
    *["198.18.0.1", "192.0.2.1", "192.88.99.1", "224.0.0.1", "239.1.1.1", "240.0.0.1"],
    *["255.255.255.255", "::", "::1", "fe80::1", "fe80::1%eth0", "fd00:ec2::254", "fec0::1"],
    *["ff02::1", "ff0e::1", "::ffff:127.0.0.1", "::ffff:a9fe:a9fe", "::127.0.0.1", "::1.1.1.1"],
    *["::ffff:0:7f00:1", "64:ff9b::a00:1", "64:ff9b:1::1", "2002:7f00:1::", "2001::f5ff:fffe"],
    *["2001:db8::1", "3fff::1", "100::1"],
]


def test_only_public_addresses_pass():
    assert list(filter(addresses.is_public, PUBLIC + NOT_PUBLIC)) == PUBLIC
    assert not any(map(addresses.is_public, ["", "a.test", "1.1.1", "0x1010101", "01.1.1.1"]))


def test_name_with_an_address_that_is_not_public_is_never_connected_to(box, network):
    names = {f"n{number}.api.test": [address] for number, address in enumerate(NOT_PUBLIC)}
    network.names |= names | {"mixed.api.test": [PUBLIC[0], "10.0.0.1"]}
    urls = [f"https://{name}/" for name in [*names, "mixed.api.test"]]
    answers = send_all(box, Http(["*.api.test"]), *urls)
    assert {answer["error"] for answer in answers} == {"Refused"}
    assert "`private`" in answers[-1]["message"]
    assert "10.0.0.1" not in answers[-1]["message"]
    assert network.connects == []


def test_name_is_resolved_once_and_the_checked_addresses_are_tried_in_turn(box, network):
    network.names["api.test"] = PUBLIC[:3]
    assert send(box, Http(["api.test"]), "https://api.test/")["error"] == "ConnectError"
    assert network.lookups == ["api.test"]
    assert network.connects == [(address, 443) for address in PUBLIC[:3]]


def test_name_that_turns_private_is_refused_from_then_on(box, network):
    http, network.names["api.test"] = Http(["api.test"]), [PUBLIC[0]]
    assert send(box, http, "https://api.test/")["error"] == "ConnectError"
    network.names["api.test"] = ["169.254.169.254"]
    assert send(box, http, "https://api.test/")["error"] == "Refused"
    assert network.connects == [(PUBLIC[0], 443)]


def test_private_admits_the_hosts_that_it_lists_and_no_others(box, network):
    network.names |= {key: ["10.0.0.7"] for key in ["a.api.test", "api.test", "other.test"]}
    http = Http(["*.test"], private=["*.api.test", "OTHER.test."])
    answers = send_all(box, http, "https://a.api.test", "https://other.test", "https://api.test")
    assert [it["error"] for it in answers] == ["ConnectError", "ConnectError", "Refused"]
    assert network.connects == [("10.0.0.7", 443)] * 2


def test_rule_that_spells_out_an_address_admits_it_for_that_host_alone(box, web, network):
    network.names["api.test"] = ["127.0.0.1"]
    urls = [f"https://{host}:{web.port}" for host in ("127.0.0.1", "localhost", "api.test")]
    answers = send_all(box, Http(urls, ssl=web.ca_file), *urls)
    assert [it.get("status") or it["error"] for it in answers] == [200, 200, "Refused"]
    assert len(web.requests) == 2


@pytest.mark.parametrize("rule", ["*.localhost", "*.0.0.1.test"])
def test_wildcard_does_not_spell_out_an_address(box, network, rule):
    host = rule.replace("*", "127")
    network.names[host] = ["127.0.0.1"]
    assert send(box, Http([rule]), f"https://{host}")["error"] == "Refused"
    assert network.connects == []


def test_other_spellings_of_an_allowed_address_are_refused_unresolved(box, plain_web, network):
    hosts = ["2130706433", "0x7f.1", "127.1", "0177.0.0.1", "[::ffff:127.0.0.1]", "127.0.0.1."]
    urls = [f"http://{host}:{plain_web.port}/" for host in hosts]
    assert {it["error"] for it in send_all(box, Http([plain_web.url]), *urls)} == {"Refused"}
    assert network.lookups == []


def test_unknown_name_says_so(box):
    answer = send(box, Http(["api.test"]), "https://api.test/")
    assert answer == {
        "error": "ResolveError",
        "message": "api.test was not found: Name or service not known",
    }


def test_real_resolver_gives_each_address_once(monkeypatch):
    found = [(0, 0, 0, "", ("::1", 1, 0, 0)), *[(0, 0, 0, "", ("10.0.0.1", 1))] * 2]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert resolve("api.test", 1) == ["::1", "10.0.0.1"]
