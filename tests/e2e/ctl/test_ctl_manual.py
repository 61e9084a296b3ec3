"""--help, the man pages and shell completion, and that they agree."""

import os
import re
import shlex

import pytest

from ctl import Terminal, ask, claim, defaults_in, every_help, help_of, options_in
from harness import BUILD, COMMPOOLCTL, COMMPOOLD, REPO, MiB, run
from raw_session import Session

BUILT = BUILD / "daemon" / "ctl"
PAGES = {
    path.name: path
    for path in (
        BUILT / "commpoolctl.1",
        BUILT / "commpoold.8",
        REPO / "daemon/man/commpool.toml.5",
    )
}
COMMON = {"--help", "--dir", "--json"}


@pytest.fixture(scope="module")
def helps():
    return every_help()


def page(name):
    return PAGES[name].read_text().replace("\\-", "-")


def options_described(text):
    return set(re.findall(r"^\.TP\n\.B[IR]? .*?(--[\w-]+)", text, re.MULTILINE))


def complete(daemon, line):
    return run(COMMPOOLCTL, "__complete", *line.split(" "), env=daemon.env).stdout.split()


def test_every_command_has_json_and_an_example_that_parses(helps):
    assert len(helps) > 15
    for path, help in helps.items():
        assert options_in(help) >= COMMON, path
        example = re.search(r"^  commpoolctl ([^>\n]*)", help, re.MULTILINE)[1]
        words = shlex.split(example)
        assert tuple(words[: len(path)]) == path
        if "--" in words:
            done = run(COMMPOOLCTL, *words[: words.index("--")], "--", "true")
        else:
            done = run(COMMPOOLCTL, "--dir", "/nonexistent", *words)
        assert done.returncode in (0, 1), (example, done.stderr)


def test_man_page_of_commpoolctl_has_exactly_the_commands_and_options_of_its_help(helps):
    general, commands = page("commpoolctl.1").split("\n.SH COMMANDS\n")
    sections = commands.partition("\n.SH ")[0].split(".SS ")[1:]
    described = {tuple(text.split("\n")[0].split()): options_described(text) for text in sections}
    expected = {path: options_in(help) - COMMON for path, help in helps.items() if path}
    assert described == expected
    assert options_described(general) == options_in(helps[()])


def test_man_page_of_commpoold_has_exactly_the_options_and_defaults_of_its_help():
    help, text = help_of(COMMPOOLD), page("commpoold.8")
    assert options_described(text) == options_in(help)
    for option, default in defaults_in(help).items():
        entry = next(part for part in text.split(".TP\n")[1:] if option in part.split("\n")[0])
        assert f"Default: {default}." in entry


def test_man_page_of_the_config_has_exactly_the_daemons_keys_and_their_defaults(tmp_path):
    def check(text):
        (tmp_path / "commpool.toml").write_text(text)
        return run(COMMPOOLD, "--check", "--config", tmp_path / "commpool.toml")

    def accepted(header):
        complaint = check(f"{header}\nzzzzzzzzzzzz = 1").stderr
        return set(re.split(", | or ", complaint.partition("expected ")[2].strip()))

    text = page("commpool.toml.5")
    top, *tables = text.partition(".SH KEYS")[2].partition("\n.SH ")[0].split(".SS ")
    sections = {"": top} | {table.split("\n")[0]: table for table in tables}
    sample = (REPO / "deploy" / "commpool.toml").read_text()
    assert "Default: " in top
    for header, section in sections.items():
        entries = {entry.split()[1]: entry for entry in section.split(".TP\n")[1:]}
        subtables = set() if header else {name.strip("[]") for name in sections if name}
        assert set(entries) | subtables == accepted(header)
        for key, entry in entries.items():
            for default in re.findall(r"Default: (\S+)\.", entry):
                assert re.search(rf'^#?{key} = "?{default}"?$', sample, re.MULTILINE), key
    assert check(text.partition(".EX\n")[2].partition(".EE")[0]).returncode == 0


def test_docs_name_every_command_and_option(helps):
    docs = (REPO / "docs" / "commpoolctl.md").read_text()
    for path, help in helps.items():
        assert "`" + " ".join(path) in docs
        if path != ("run",):
            assert options_in(help) <= set(re.findall(r"--[\w-]+", docs)), path


def test_man_pages_are_well_formed():
    done = run("mandoc", "-T", "lint", "-W", "warning", *PAGES.values())
    assert (done.returncode, done.stdout) == (0, "")


def test_pages_and_completions_are_installed_where_man_and_the_shells_look(tmp_path):
    done = run("cmake", "--install", BUILT, "--prefix", tmp_path, "--component", "daemon")
    assert done.returncode == 0, done.stderr
    share = tmp_path / "share"
    for source in PAGES.values():
        assert (share / "man" / f"man{source.suffix[1:]}" / source.name).is_file()
    for shell, path in [
        ("bash", "bash-completion/completions/commpoolctl"),
        ("fish", "fish/vendor_completions.d/commpoolctl.fish"),
        ("zsh", "zsh/vendor-completions/_commpoolctl"),
    ]:
        assert (share / path).read_text() == run(COMMPOOLCTL, "completion", shell).stdout


def test_completion_knows_every_option_and_asks_the_daemon_for_names(start_daemon, helps):
    daemon = start_daemon("--lease-ttl", "10m", sim=True)
    for path, help in helps.items():
        assert set(complete(daemon, " ".join([*path, "--"]))) == options_in(help)
    with Session(daemon.client_socket) as session:
        ids = [claim(session, MiB, job=job) for job in ("llama", "$(id)", "a b", "x\ny", ":files")]
        for line, expected in [
            ("--json wa", ["waiters", "watch"]),
            ("quota ", ["clear", "list", "set"]),
            ("drain host G", ["GPU-51300000", "GPU-51300001"]),
            ("drain --pool=h", ["--pool=host"]),
            ("leases --state e", ["expired"]),
            ("leases --job ", ["llama"]),
            ("leases --pid ", [str(os.getpid())]),
            ("revoke ", sorted(map(str, ids))),
            ("quota set uid:1 ", []),
            ("--dir /nonexistent drain ", []),
        ]:
            assert complete(daemon, line) == expected, line


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        (["bash", "--norc"], "source <(commpoolctl completion bash)"),
        (["zsh", "-f"], "autoload compinit; compinit -Du; source <(commpoolctl completion zsh)"),
        (["zsh", "-f"], "fpath+=~/functions; autoload compinit; compinit -Du"),
        (["fish", "--no-config", "--private"], "commpoolctl completion fish | source"),
    ],
    ids=["bash", "zsh", "zsh-autoloaded", "fish"],
)
def test_tab_completes_in_a_real_shell(daemon, tmp_path, shell, setup):
    daemon.ctl("quota", "set", "uid:7/slurm:42", "1M")
    (tmp_path / "functions").mkdir()
    (tmp_path / "functions" / "_commpoolctl").write_text(ask(daemon, "completion", "zsh")["script"])
    # Without this, fish starts a long job that makes completions from every man page.
    (tmp_path / ".local" / "share" / "fish" / "generated_completions").mkdir(parents=True)
    path = os.pathsep.join([str(COMMPOOLCTL.parent), os.environ["PATH"]])
    env = daemon.env | {"PATH": path, "HOME": str(tmp_path)}
    with Terminal(*shell, env=env, columns=250) as terminal:
        terminal.type(f"cd; {setup}; echo set''up\n")
        terminal.wait_for("^setup")
        # Each X shows that the word before it was completed, and not merely suggested.
        for typed, completed in [
            ("quo\tcl\tuid:7/\t--po\tho\tX", "quota clear uid:7/slurm:42 --pool host X"),
            ("drain --pool=h\tX", "drain --pool=host X"),
            ("status --dir func\tX", "status --dir functions/X"),
            ("run -- commpoolc\tX", "run -- commpoolctl X"),
        ]:
            terminal.type("\x15commpoolctl " + typed)
            terminal.wait_for(f"commpoolctl {completed}$")
