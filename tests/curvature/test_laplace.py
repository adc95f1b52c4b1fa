from tests.privacy.fashion_files import write_fashion_files


def test_the_posterior_is_less_sure_than_the_network(run_example, tmp_path):
    write_fashion_files(tmp_path, records=60)
    out = run_example("laplace.py", "--data", tmp_path, "--train", 50, "--test", 10, "--epochs", 15)
    upright, *_, sideways = ([*map(float, line.split()[1:])] for line in out.splitlines()[2:-1])
    assert min(upright[:2]) > 0.8  # Both are accurate.
    assert sideways[3] < sideways[2]
    assert (tmp_path / "outputs/laplace.png").stat().st_size > 1000
