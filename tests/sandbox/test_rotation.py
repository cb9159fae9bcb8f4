"""Sources that change during a run."""

import pytest

from tests.support.brokers import eventually
from tests.support.tokens import KEY

POLL = 'for i in $(seq 300); do curl -sf -H "Authorization: Bearer scrydon_secret_key" https://{api}/ >/dev/null; [ -e stop ] && exit; sleep 0.1; done; exit 1'


def bound_to(source, **more):
    return {"credentials": {"key": {"from": source, "hosts": ["api.test"], **more}}}


def test_a_refreshed_command_runs_out_of_the_sandboxs_reach(run, upstream, api):
    secret = run.write("../secret", KEY)
    script = f"cat {secret}; cat planted $(printenv WORKSPACE | sed s,$,/planted,) 2>/dev/null; true"
    run.policy(upstream.port, name="policy.yaml", **bound_to({"command": ["sh", "-c", script]}, refresh="1s"))
    process = run.start(
        "sh", "-c", "echo -planted > planted; " + POLL.format(api=api), env={"WORKSPACE": str(run.work)}
    )
    eventually(lambda: upstream.seen)
    secret.write_text("the-second-value")
    eventually(lambda: KEY not in upstream.seen[-1].headers["authorization"])
    run.write("stop", "")
    assert (process.wait(), upstream.seen[-1].headers["authorization"]) == (0, "Bearer the-second-value")


@pytest.mark.parametrize(
    "command",
    [
        "sh ci/token.sh",
        "make -C ci",
        "make -CWORK/ci",
        "sh -c 'cd WORK/ci && sh token.sh'",
        "sh -c 'sh $WORKSPACE/ci/token.sh'",
    ],
)
def test_a_refreshed_command_cannot_name_a_writable_folder(run, command):
    run.write("ci/token.sh", f"echo {KEY}")
    run.policy(
        name="policy.yaml", **bound_to({"command": command.replace("WORK/", f"{run.work}/")}, refresh="1m")
    )
    result = run("true", env={"WORKSPACE": str(run.work)})
    assert (result.returncode, "keep it elsewhere" in result.stderr) == (2, True)


def test_replacing_a_secret_in_a_shared_folder_ends_the_run(run, upstream, api):
    secret = run.write("secret", KEY)
    run.policy(upstream.port, name="policy.yaml", **bound_to({"file": "secret"}))
    process = run.start("sh", "-c", POLL.format(api=api))
    eventually(lambda: upstream.seen)
    run.write("../next", "the-second-value").rename(secret)
    assert (process.wait(), "was replaced in a folder" in process.stderr.read()) == (2, True)


@pytest.mark.parametrize(
    ("name", "source"), [("app/.env", {"env": "KEY"}), ("app/token", {"command": ["cat", "work/app/token"]})]
)
def test_so_does_replacing_any_other_file_whose_secret_was_covered(run, name, source):
    file = run.write(name, KEY)
    run.policy(**bound_to(source))
    process = run.start("sh", "-c", "echo; exec sleep 30")
    process.stdout.readline()
    run.write("../next", KEY).rename(file)
    assert (process.wait(), f"{name} was replaced" in process.stderr.read()) == (2, True)


def test_the_command_may_move_a_covered_file_with_its_folder(run):
    run.write("app/.env", KEY)
    result = run.sh("mv app moved; sleep 0.2; cat moved/.env")
    assert (result.returncode, result.stdout) == (0, "scrydon_secret_key")
