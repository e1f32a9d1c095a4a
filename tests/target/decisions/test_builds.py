import os
import shlex
from pathlib import Path

import pytest
import torch
from torch._inductor.codecache import CppCodeCache, FxGraphCache
from torch._inductor.cpp_builder import CppBuilder, CppOptions

from torchblame.model.decisions.plan import AS_IT_IS, Plan
from torchblame.target.decisions.hooks import in_force
from torchblame.target.patching import wrapped


def compiler_that(write):
    def run(original, command, cwd):
        words = shlex.split(command)
        write(Path(words[words.index("-o") + 1]))

    return wrapped("torch._inductor.cpp_builder:run_compile_cmd", run)


def is_ended_half_way(output):
    output.touch()
    raise KeyboardInterrupt


def probe(places):
    return in_force(Plan(), places, lambda event: None)


def test_a_kernel_whose_build_was_ended_is_built_by_the_next_probe(places, tmp_path):
    source = f'extern "C" int answer() {{ return 42; }} // {tmp_path}'
    with torch._inductor.config.patch(cpp_cache_precompile_headers=False):
        with probe(places):
            torch._inductor.cpu_vec_isa.pick_vec_isa()
            with compiler_that(is_ended_half_way), pytest.raises(KeyboardInterrupt):
                CppCodeCache.load(source)
        with probe(places):
            assert CppCodeCache.load(source).answer() == 42


def test_half_a_precompiled_header_is_not_left_for_the_users_own_runs(places, tmp_path):
    (header := tmp_path / "prefix.h").write_text("int answer();")
    with probe(places):
        builder = CppBuilder(str(header), str(header), CppOptions(precompiling=True))
        built = Path(builder.get_target_file_path())
        with compiler_that(is_ended_half_way), pytest.raises(KeyboardInterrupt):
            builder.build()
        assert not built.exists()
        builder.build()
    assert sorted(tmp_path.glob("prefix.h.*")) == [built]
    assert built.stat().st_size > 0


@pytest.mark.parametrize("compile_only", [False, True])
def test_a_build_that_starts_after_its_probe_has_ended_leaves_no_half_either(places, tmp_path, compile_only):
    with probe(places):
        folder = Path(places.kernels, tmp_path.name)
        builder = CppBuilder("queued", "queued.cpp", CppOptions(compile_only=compile_only), output_dir=str(folder))
    with compiler_that(is_ended_half_way), pytest.raises(KeyboardInterrupt):
        builder.build()
    assert not Path(builder.get_target_file_path()).exists()


def test_what_the_job_builds_outside_the_cache_is_written_in_place(places, tmp_path):
    written = []
    with probe(places), compiler_that(written.append):
        CppBuilder("model", "model.cpp", CppOptions(), output_dir=str(tmp_path / "release")).build()
    assert written == [tmp_path / "release" / "model.so"]


def test_an_entry_of_the_users_whose_copying_was_ended_is_copied_again(places, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", places.kernels)
    (theirs := Path(places.users_cache, "fxgraph", "bc", "abcd")).mkdir(parents=True)
    (theirs / "entry").write_text("whole")

    def end_half_way(original, source, copy, **kwargs):
        is_ended_half_way(Path(copy))

    with in_force(AS_IT_IS, places, lambda event: None):
        with monkeypatch.context() as ended, wrapped("shutil:copyfile", end_half_way), pytest.raises(KeyboardInterrupt):
            ended.setattr(os, "getpid", lambda: 0)
            FxGraphCache._get_tmp_dir_for_key("abcd")
        assert Path(FxGraphCache._get_tmp_dir_for_key("abcd"), "entry").read_text() == "whole"
