from torch._inductor import codecache

from torchblame.target.hosts import toolchain


def test_a_header_is_looked_for_once_for_each_command_and_again_if_it_has_gone(tmp_path, monkeypatch):
    asked = []

    def precompile(header, hashable_cmd_line, **more):
        asked.append(hashable_cmd_line)
        (tmp_path / hashable_cmd_line).touch()
        return str(tmp_path / hashable_cmd_line)

    def header_for(command):
        with toolchain.shared_in(tmp_path / "shared"):
            return codecache._precompile_header("prefix.h", command, device_type="cpu")

    monkeypatch.setattr(codecache, "_precompile_header", precompile)
    assert list(map(header_for, ["gcc", "clang", "gcc"])) == [str(tmp_path / name) for name in ("gcc", "clang", "gcc")]
    (tmp_path / "gcc").unlink()
    assert (header_for("gcc"), asked) == (str(tmp_path / "gcc"), ["gcc", "clang", "gcc"])
