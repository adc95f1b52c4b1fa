import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import eachgrad
from eachgrad.kernels import cpu
from eachgrad.kernels.cpu import compiling, threads
from eachgrad.kernels.cpu import vectors as v
from eachgrad.kernels.cpu.compiling import Kernel, helper, share
from eachgrad.kernels.cpu.emitting import Register, loop, unrolled
from eachgrad.kernels.switch import forced_lanes, tuned_enabled


class Span(NamedTuple):
    count: int
    stride: int


@helper
def affine(vector, scale):
    return 1 - vector * scale / 2


@Kernel
def scaled(part, parts, x, out, span, scale, negate, extra):
    first, last = share(span.count, part, parts)
    for i in range(first, last, v.lanes(x)):
        y = affine(v.load_part(x, i, last - i), scale)
        if extra is not None:
            y += extra[span.stride]
        v.store_part(out, i, -y if negate else y, last - i)


@unrolled
def transpose_and_sum(x, out, rows):
    width = v.lanes(x)
    for i, row in enumerate(v.transposed([v.load(x, i * width) for i in range(width)])):
        v.store(out, i * width, row)
    sums = Register(v.splat(0, x))
    for i in loop(rows):
        sums.set(sums.get() + v.load(x, i * width) * v.broadcast(x, i))
    return v.total(sums.get())


@Kernel
def assorted(part, parts, x, flags, square, out, rows):
    width, room = v.lanes(x), v.stack(2, x)
    out[0] = transpose_and_sum(x, square, rows)
    v.store(room, width, v.load(x, 0))
    row = v.load(v.shifted(room, width), 0)
    v.store(out, width, v.exp(row * 30))
    v.store(out, 2 * width, v.sqrt(v.at_most(v.at_least(row, 0), 1)))
    v.store(out, 3 * width, v.kept(row, flags, 1))


def check_scaled(parts, negate=False, extra=None):
    x, out = torch.randn(37), torch.zeros(40)
    scaled(parts, x, out, Span(37, 1), 3.0, negate, extra)
    expected = (1 - 1.5 * x + (0 if extra is None else extra[1])) * (-1 if negate else 1)
    torch.testing.assert_close(out, torch.cat([expected.float(), torch.zeros(3)]))


def run_python(code, **environment):
    paths = os.pathsep.join(sys.path)
    environment = {**os.environ, "PYTHONPATH": paths, **environment}
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("parts", [1, 2, 50])
def test_every_kind_of_argument_arrives(parts):
    check_scaled(parts)
    check_scaled(parts, True, torch.randn(2, dtype=torch.float64))


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_vector_operations_at_every_width(lanes):
    x, flags = torch.randn(lanes, lanes), torch.rand(lanes + 1) < 0.5
    square, out = torch.empty_like(x), torch.empty(4, lanes)
    with forced_lanes(lanes):
        assorted(1, x, flags, square, out, 3)
    assert torch.equal(square, x.T)
    torch.testing.assert_close(out[0, 0], (x[0, :3] @ x[:3]).sum())
    torch.testing.assert_close(out[1], (x[0] * 30).clamp(-87, 88).exp(), rtol=4e-7, atol=0)
    torch.testing.assert_close(out[2], x[0].clamp(0, 1).sqrt())
    assert torch.equal(out[3], x[0] * flags[1:])


def test_plain_threads_stand_in_for_openmp():
    with (
        mock.patch.object(threads, "_openmp_parallel", return_value=None),
        mock.patch.object(torch, "get_num_threads", return_value=3),
    ):
        check_scaled(5)


def test_first_use_says_so_and_is_cached_and_threads_survive_a_fork(tmp_path):
    code = """
import os, sys, torch
import eachgrad.kernels.convolution
assert "numba" not in sys.modules
from tests.kernels.test_compiling import check_scaled
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
tasks = "/proc/self/task"
count = lambda: len(os.listdir(tasks)) if os.path.isdir(tasks) else 0
before = count()
check_scaled(2)
assert torch.get_num_threads() == 2 and count() == before
if hasattr(os, "fork"):
    if not os.fork():
        check_scaled(2)
        os._exit(0)
    assert os.wait()[1] == 0
"""
    assert "compiling the kernel scaled" in run_python(code, NUMBA_CACHE_DIR=str(tmp_path))
    assert "compiling" not in run_python(code, NUMBA_CACHE_DIR=str(tmp_path))


def test_a_kernels_sources_do_not_depend_on_what_else_is_imported():
    from eachgrad.kernels.cpu import matmul_kernel, noise_kernel

    sources = compiling._source_files([matmul_kernel], set())
    assert {matmul_kernel.__file__, v.__file__} <= sources
    assert noise_kernel.__file__ not in sources


def zero_the_middle(data):
    return data[: len(data) // 2] + bytes(512) + data[len(data) // 2 + 512 :]


@pytest.mark.parametrize("damage", [zero_the_middle, lambda data: data[: len(data) // 2]])
@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
def test_a_damaged_cache_is_rebuilt(damage, suffix, tmp_path, monkeypatch, caplog):
    def fill(part, parts, out):
        out[part] = 7

    def is_compiled():
        """A new Kernel knows only what is on the disk."""
        caplog.clear()
        out = torch.zeros(2)
        Kernel(fill)(2, out)
        assert out.tolist() == [7, 7]
        return "compiling the kernel fill" in caplog.text

    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path))
    assert [is_compiled(), is_compiled()] == [True, False]
    for path in tmp_path.rglob(f"*.{suffix}"):
        path.write_bytes(damage(path.read_bytes()))
    assert [is_compiled(), is_compiled()] == [True, False]


def test_compiles_where_nothing_can_be_written(caplog):
    @Kernel
    def mark(part, parts, out):
        out[part] = parts

    out = torch.zeros(3, dtype=torch.int64)
    with mock.patch("tempfile.TemporaryFile", side_effect=PermissionError):
        with caplog.at_level(logging.INFO, "eachgrad"):
            mark(3, out)
        assert "without Numba's cache" in caplog.text
    assert out.tolist() == [3, 3, 3]


def test_threads_that_meet_a_new_kernel_compile_it_once():
    @Kernel
    def count(part, parts, out):
        out[0] += 1

    outs = [torch.zeros(1) for _ in range(3)]
    with (
        mock.patch.object(count, "_compiled", wraps=count._compiled) as compiler,
        ThreadPoolExecutor(3) as pool,
    ):
        list(pool.map(lambda out: count(1, out), outs))
    assert (compiler.call_count, torch.cat(outs).tolist()) == (1, [1, 1, 1])


def test_the_switch_nests_and_reaches_other_threads(monkeypatch):
    monkeypatch.setenv("EACHGRAD_TUNED_KERNELS", "0")
    seen = [tuned_enabled()]
    with eachgrad.tuned_kernels(True):
        other = threading.Thread(target=lambda: seen.append(tuned_enabled()))
        other.start()
        other.join()
        with eachgrad.tuned_kernels(False):
            seen.append(tuned_enabled())
        seen.append(tuned_enabled())
    assert [*seen, tuned_enabled()] == [False, True, False, True, False]


def test_the_switch_refuses_other_values(monkeypatch):
    with pytest.raises(eachgrad.InvalidArgument, match="True or False"):
        eachgrad.tuned_kernels("off").__enter__()
    monkeypatch.setenv("EACHGRAD_TUNED_KERNELS", "maybe")
    with pytest.raises(eachgrad.InvalidArgument, match="0 or 1"):
        tuned_enabled()


def test_only_plain_float32_memory_is_tuned():
    x = torch.ones(2, 2)
    assert cpu.suits(x, torch.nn.Parameter(x, requires_grad=False))
    assert not cpu.suits(torch.nn.Parameter(x))
    assert not any(map(cpu.suits, [x.double(), x.to("meta"), x.to_sparse(), torch._neg_view(x)]))
    assert not torch.vmap(lambda row: torch.tensor(cpu.suits(row)))(x).any()
