"""The hashes that stand for large arguments."""

from toolbus.telemetry.fingerprints import Fingerprints


def test_the_hash_of_a_large_value_depends_on_all_of_it_and_on_the_key():
    value = bytes(100_000)
    values = [value, value + b"\0", b"\1" + value[1:], value[:-1] + b"\1"]
    hashes = {Fingerprints(key, large=1000).of(each) for key in (b"one", b"one", b"other") for each in values}
    assert len(hashes) == 2 * len(values)
