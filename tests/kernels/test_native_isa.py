from pathlib import Path

import pytest

from baton.kernels.cpu.kernels import isas


@pytest.mark.skipif("avx512" not in isas(), reason="there are no AVX-512 kernels here")
def test_pairing_is_chosen_only_from_zen_5_on():
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    pays = cpu["vendor_id"] == "AuthenticAMD" and int(cpu["cpu family"]) >= 26
    assert isas()[0] == ("avx512-paired" if pays else "avx512")
