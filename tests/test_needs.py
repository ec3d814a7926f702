import pytest

from tests import needs
from tests.launch.network import ssh_servers


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_program_skips_for_users_and_fails_in_ci(ci, outcome, monkeypatch, tmp_path):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(needs, "SSHD", str(tmp_path / "sshd"))
    with pytest.raises(outcome.Exception, match="needs .*sshd"), ssh_servers([], tmp_path / "ssh"):
        pass
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(outcome.Exception, match="needs (root|ip and tc)"):
        needs.require("root")
