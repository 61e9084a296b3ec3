from harness import REPO, run


def test_shellcheck_passes_the_scripts():
    patterns = ["deploy/**/*.sh", "deploy/slurm/*log", "deploy/debian/*.post*", "tests/deploy/*.sh"]
    scripts = [script for pattern in patterns for script in REPO.glob(pattern)]
    assert len(scripts) >= 6
    done = run("shellcheck", "--external-sources", *scripts)
    assert done.returncode == 0, done.stdout
